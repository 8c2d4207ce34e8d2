"""The tunix adapter in that library's sampler and its trainer's scoring, with its toy model."""

import inspect

import jax
import numpy as np
import pytest
import scipy.special
import support
from documented import run_snippet

import jax_sample
from jax_sample.adapters import tunix as adapter

nnx = pytest.importorskip("flax.nnx")
sampler = pytest.importorskip("tunix.generate.sampler")
common = pytest.importorskip("tunix.rl.common")
toys = pytest.importorskip("tunix.tests.test_common")

PLACES = {
    "sample_top_p": sampler,
    "selective_log_softmax": common,
    "compute_entropy_from_logits": common,
}
VOCAB = toys.MockVocab()
PROMPTS = ["hello world", "My name is"]


@pytest.fixture
def model():
    config = toys.ModelConfig(num_layers=1, vocab_size=VOCAB.GetPieceSize())
    return toys.ToyTransformer(config, rngs=nnx.Rngs(0))


@pytest.fixture
def install(monkeypatch):
    for name, module in PLACES.items():
        monkeypatch.setattr(module, name, getattr(module, name))  # to be restored afterwards

    def install():
        run_snippet("tunix")
        assert all(getattr(PLACES[name], name) is getattr(adapter, name) for name in PLACES)
        jax.clear_caches()

    yield install
    jax.clear_caches()


def generate(model, prompts, steps, **options):
    cache = sampler.CacheConfig(cache_size=16, num_layers=1, num_kv_heads=4, head_dim=16)
    return sampler.Sampler(model, VOCAB, cache)(
        prompts, steps, max_prompt_length=4, forbidden_tokens=[0, 1, 2], **options
    )


@pytest.mark.parametrize("name", PLACES)
def test_the_signatures_are_tunixs(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(x.name, x.kind, x.default) for x in found]

    assert parameters(adapter) == parameters(PLACES[name])


def test_greedy_text_and_its_log_probabilities_are_tunixs(model, install):
    expected = generate(model, PROMPTS, 6, return_logprobs=True)
    install()
    # tunix's own greedy mode does not call the function that is replaced.
    got = generate(model, PROMPTS, 6, return_logprobs=True, temperature=1.0, top_p=1.0, top_k=1)
    assert got.text == expected.text
    support.assert_close(got.logprobs, expected.logprobs)


def test_without_filters_a_seed_keeps_its_text(model, install):
    options = {"temperature": 1.5, "top_p": 1.0, "seed": 3}
    expected = generate(model, PROMPTS, 6, **options)
    install()
    assert generate(model, PROMPTS, 6, **options).text == expected.text


def test_the_distribution(model, install):
    settings = {"temperature": 0.7, "top_k": 8, "top_p": 0.8}
    install()
    output = generate(model, PROMPTS[:1] * 1000, 1, return_logits=True, **settings)
    logits = np.array(output.logits[0][0])
    logits[:3] = -np.inf
    probabilities = scipy.special.softmax(jax_sample.filter_logits(logits, **settings))
    assert 1 < np.count_nonzero(probabilities) < 8
    support.assert_distributed(output.tokens, probabilities)


def test_nan_weights_give_token_0_and_a_nan_log_probability(model, install):
    nnx.update(model, jax.tree.map(lambda x: x * np.nan, nnx.state(model, nnx.Param)))
    install()
    output = generate(model, PROMPTS, 6, temperature=1.0, top_p=0.9, return_logprobs=True)
    np.testing.assert_array_equal(output.tokens, np.zeros((2, 6)))
    assert np.isnan(output.logprobs).all()


def test_the_trainers_scores_and_gradients_are_tunixs(model, install):
    graph, state = nnx.split(model)
    prompts, completions = np.int32([[0, 1, 5], [1, 10, 11]]), np.int32([[6, 9, 2], [12, 2, 0]])

    def loss(state):
        scores = common.compute_per_token_logps(
            graph, state, prompts, completions, pad_id=0, eos_id=2,
            stop_gradient=False, return_entropy=True, temperature=0.7,
        )  # fmt: skip
        return scores[0].sum() + 0.5 * scores[1].sum(), scores

    expected = jax.jit(jax.grad(loss, has_aux=True))(state)
    install()
    step = jax.grad(loss, has_aux=True)
    assert support.custom_calls(step, state)
    for got, wanted in zip(*map(jax.tree.leaves, (jax.jit(step)(state), expected)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
