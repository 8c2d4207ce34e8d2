"""tunix's own models at tiny sizes, and the adapter's installation for the length of one test."""

import dataclasses

import jax
import numpy as np
import pytest
from documented import run_snippet
from flax import nnx
from tunix.dist_rl.rollout import vanilla_sampler
from tunix.generate import sampler
from tunix.models.gemma import model as gemma
from tunix.models.gemma import sampler as gemma_sampler
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma4 import model as gemma4
from tunix.models.llama3 import model as llama3
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3
from tunix.rl import common

MODELS = {
    "gemma2": (gemma.Gemma, gemma.ModelConfig.gemma2_2b()),
    "gemma3": (gemma3.Gemma3, gemma3.ModelConfig.gemma3_270m()),
    "gemma4": (gemma4.Gemma4, gemma4.ModelConfig.gemma4_12b()),
    "llama3": (llama3.Llama3, llama3.ModelConfig.llama3p1_8b()),
    "qwen2": (qwen2.Qwen2, qwen2.ModelConfig.qwen2p5_0p5b()),
    "qwen3": (qwen3.Qwen3, qwen3.ModelConfig.qwen3_0p6b()),
}


def tiny_model(name, vocab, **changes):
    kind, config = MODELS[name]
    sizes = {"vocab_size": vocab, "num_embed": vocab, "num_layers": 1, "embed_dim": 32}
    sizes |= {"hidden_dim": 32, "num_heads": 2, "num_kv_heads": 2, "head_dim": 8}
    sizes = {name: size for name, size in sizes.items() if hasattr(config, name)}
    config = dataclasses.replace(config, **sizes | changes)
    graph, state = nnx.split(nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0))))
    return nnx.merge(graph, at_random(state))


def at_random(state):
    """Float32 weights that are larger than at initialisation, so that rows are far from uniform."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: jax.numpy.float32(rng.normal(0, 0.5, x.shape)), state)


@pytest.fixture
def install():
    own = {x: dict(vars(x)) for x in (common, sampler, vanilla_sampler, gemma_sampler)}
    yield lambda: run_snippet("tunix")
    for module, names in own.items():
        vars(module).update(names)
    jax.clear_caches()
