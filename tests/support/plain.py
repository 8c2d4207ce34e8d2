"""The differentiable results as their definitions have them, in plain JAX, for float64."""

import jax
import jax.numpy as jnp


def logits(floats, lists, *, edited=True):
    """`Logits.array()`. `floats` has its float arrays by name, and `lists` all else."""
    x = floats["values"]
    if "head" in floats or "embedding" in floats:
        x = x @ (floats["head"] if "head" in floats else floats["embedding"].T)
        x = x + floats["head_bias"][None] if "head_bias" in floats else x
    if cap := lists.get("soft_cap"):
        x = cap * jnp.tanh(x / cap)
    tokens = jnp.arange(x.shape[-1])

    def counts(name):
        return (lists[name][..., None] == tokens[None, None]).astype(x.dtype)

    exists = jnp.broadcast_to(tokens < lists.get("vocab_size", len(tokens)), x.shape)
    if edited and "allowed" in lists:
        exists &= counts("allowed").any(1)
    if edited and "bias" in floats:
        x = x + jnp.einsum("rm,rmv->rv", floats["bias"], counts("bias_tokens"))
    if edited and "repetition" in floats:
        used, repetition = counts("output_tokens").sum(1), floats["repetition"][:, None]
        seen = (used > 0) | counts("prompt_tokens").any(1)
        x = jnp.where(seen, jnp.where(x > 0, x / repetition, x * repetition), x)
        x = x - floats["frequency"][:, None] * used - jnp.where(used > 0, floats["presence"], 0)
    return x, exists


def log_softmax(x, kept):
    """With zeros for the tokens that are not kept, and the logsumexp."""
    total = jax.nn.logsumexp(x, -1, where=kept, keepdims=True)
    return jnp.where(kept, x - total, 0), total[..., 0]


def entropy(logprobs):
    return -(jnp.exp(logprobs) * logprobs).sum(-1)


def kl(log_p, log_q, kept):
    return jnp.where(kept, jnp.exp(log_p) * (log_p - log_q), 0).sum(-1)


def js(log_p, log_q, kept_p, kept_q, beta):
    mixture = jnp.where(kept_p, beta * jnp.exp(log_p), 0)
    mixture += jnp.where(kept_q, (1 - beta) * jnp.exp(log_q), 0)
    log_m = jnp.log(jnp.where(kept_p | kept_q, mixture, 1))
    return beta * kl(log_p, log_m, kept_p) + (1 - beta) * kl(log_q, log_m, kept_q)
