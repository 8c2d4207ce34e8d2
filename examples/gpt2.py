"""GPT-2 in plain JAX, for one sequence. `vmap` makes a batch of it."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jax_sample

Weights = dict[str, jax.Array]
Cache = list[tuple[jax.Array, jax.Array]]

END_OF_TEXT = 50256
HEAD_SIZE = 64  # In every size of GPT-2.


def model_file(model: str, name: str) -> str:
    """The path of a file of `model`, which is a folder or a name on the Hugging Face Hub."""
    # The loaders import their own packages, so that the model itself needs none of them.
    from huggingface_hub import hf_hub_download

    return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)


def load_tokenizer(model: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(model_file(model, "tokenizer.json")).compile()


def load_weights(model: str) -> Weights:
    from safetensors.numpy import load_file

    tensors = load_file(model_file(model, "model.safetensors"))
    weights = {name.removeprefix("transformer."): array for name, array in tensors.items()}
    if "h.0.attn.c_attn.weight" not in weights:
        raise ValueError("its tensors are not GPT-2's")
    # Matrices become [outputs, inputs]. As left operands, a CPU multiplies them 2-3 times faster.
    return jax.device_put({name: x.T if ".c_" in name else x for name, x in weights.items()})


def empty_cache(weights: Weights, length: int) -> Cache:
    """A pair of arrays for each layer, keys and values, with room for `length` tokens."""
    embedding = weights["wte.weight"]
    zeros = jnp.zeros((embedding.shape[1] // HEAD_SIZE, length, HEAD_SIZE), embedding.dtype)
    return [(zeros, zeros) for name in weights if name.endswith("ln_1.weight")]


def forward(
    weights: Weights, cache: Cache, tokens: jax.Array, position: int | jax.Array
) -> tuple[jax.Array, Cache]:
    """Reads `tokens[T]`, the first at `position`. Returns `logits[T, V]` and the new cache.

    What the cache holds from `position` on is ignored, so going back needs no clearing.
    """
    hidden, cache = hidden_states(weights, cache, tokens, position)
    return (weights["wte.weight"] @ hidden.T).T, cache


def hidden_states(
    weights: Weights, cache: Cache, tokens: jax.Array, position: int | jax.Array
) -> tuple[jax.Array, Cache]:
    """`forward` without its last step, the product with the token embedding."""

    def linear(name: str, x: jax.Array) -> jax.Array:
        return (weights[f"{name}.weight"] @ x.T).T + weights[f"{name}.bias"][None]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=1e-5, algorithm="stable")
        return x * weights[f"{name}.weight"][None] + weights[f"{name}.bias"][None]

    heads, length, _ = cache[0][0].shape
    positions = position + jnp.arange(len(tokens))
    visible = jnp.arange(length)[None, None, :] <= positions[None, :, None]
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    new_cache = []
    for layer, (keys, values) in enumerate(cache):
        qkv = linear(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x))
        q, k, v = qkv.reshape(len(tokens), 3, heads, HEAD_SIZE).transpose(1, 2, 0, 3)
        keys = jax.lax.dynamic_update_slice_in_dim(keys, k, position, axis=1)
        values = jax.lax.dynamic_update_slice_in_dim(values, v, position, axis=1)
        new_cache.append((keys, values))
        scores = jnp.einsum("htd,hsd->hts", q, keys) * HEAD_SIZE**-0.5
        attended = jnp.einsum("hts,hsd->thd", jax.nn.softmax(scores, where=visible), values)
        x += linear(f"h.{layer}.attn.c_proj", attended.reshape(x.shape))
        hidden = linear(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x))
        x += linear(f"h.{layer}.mlp.c_proj", jax.nn.gelu(hidden))
    return norm("ln_f", x), new_cache


@jax.jit(static_argnames="room")
def prefill(weights: Weights, prompt: jax.Array, room: int) -> Cache:
    """A cache of the prompt but for its last token, which the first decoding step reads."""
    return forward(weights, empty_cache(weights, len(prompt) + room), prompt[:-1], 0)[1]


def unstored_logits(weights: Weights, prompt: jax.Array, tokens: jax.Array) -> jax_sample.Logits:
    """For training: the logits that each of `tokens[texts, T]` follows, after the prompt."""

    def of_text(tokens: jax.Array) -> jax.Array:
        # A -1 reads the last embedding, but only padding comes after it.
        text = jnp.concatenate([prompt, tokens[:-1]])
        hidden, _ = hidden_states(weights, empty_cache(weights, len(text)), text, 0)
        return hidden[len(prompt) - 1 :]

    return jax_sample.Logits(jax.vmap(of_text)(tokens), embedding=weights["wte.weight"])
