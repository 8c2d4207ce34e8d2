"""The tunix adapter in that library's three samplers."""

import asyncio
import importlib
import inspect

import jax
import numpy as np
import pytest
import scipy.special
import support

import jax_sample
from jax_sample.adapters import tunix as adapter

pytest.importorskip("tunix")
toys = importlib.import_module("tunix.tests.test_common")
nnx = importlib.import_module("flax.nnx")
tunix = importlib.import_module("tunix_support")
common, sampler, install = tunix.common, tunix.sampler, tunix.install

VOCAB = toys.MockVocab()
PROMPTS = ["hello world", "My name is"]
SETTINGS = {"temperature": 0.7, "top_k": 8, "top_p": 0.8}


@pytest.fixture
def model():
    config = toys.ModelConfig(num_layers=1, vocab_size=VOCAB.GetPieceSize())
    return toys.ToyTransformer(config, rngs=nnx.Rngs(0))


@pytest.fixture
def draws(monkeypatch):
    """The settings of each call that is traced to jax_sample's draw."""
    calls = []

    def sample(key, logits, **settings):
        calls.append(settings)
        return jax_sample.sample(key, logits, **settings)

    monkeypatch.setattr(adapter._draws, "sample", sample)
    return calls


def generate(model, prompts, steps, **options):
    cache = sampler.CacheConfig(cache_size=16, num_layers=1, num_kv_heads=4, head_dim=16)
    return sampler.Sampler(model, VOCAB, cache)(
        prompts, steps, max_prompt_length=4, forbidden_tokens=[0, 1, 2], **options
    )


def test_each_replacement_has_tunixs_signature(install):
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(x.name, x.kind, x.default) for x in found]

    modules = common, sampler, tunix.vanilla_sampler, tunix.gemma_sampler
    own = {(module, name): x for module in modules for name, x in vars(module).items()}
    install()
    replaced = {place: x for place, x in own.items() if getattr(*place) is not x}
    assert len(replaced) == 8
    for place, function in replaced.items():
        assert parameters(getattr(*place)) == parameters(function)


def test_another_version_of_tunix_is_refused_whole(install, monkeypatch):
    monkeypatch.delattr(sampler, "sample_top_p")
    with pytest.raises(RuntimeError, match="has no sample_top_p, so the adapter does not fit"):
        install()
    assert common.selective_log_softmax is not adapter.selective_log_softmax


def test_installing_reaches_a_sampler_that_has_already_run(model, install, draws):
    cache = sampler.CacheConfig(cache_size=16, num_layers=1, num_kv_heads=4, head_dim=16)
    running = sampler.Sampler(model, VOCAB, cache)
    running(PROMPTS, 2, **SETTINGS)
    install()
    install()
    running(PROMPTS, 2, **SETTINGS)
    assert draws == [SETTINGS] * 2  # The prefill, and the decoding loop.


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


def assert_follows_the_settings(tokens, logits):
    probabilities = scipy.special.softmax(jax_sample.filter_logits(logits, **SETTINGS))
    assert 1 < np.count_nonzero(probabilities) < 8
    support.assert_distributed(tokens, probabilities)


def test_the_distribution(model, install, draws):
    install()
    output = generate(model, PROMPTS[:1] * 1000, 1, return_logits=True, **SETTINGS)
    logits = np.array(output.logits[0][0])
    logits[:3] = -np.inf
    assert draws == [SETTINGS] * 2
    assert_follows_the_settings(output.tokens, logits)


def test_the_distributed_rollouts(model, install, draws):
    install()
    module = tunix.vanilla_sampler
    config = module.configs.RolloutConfig(
        max_tokens_to_generate=1, kv_cache_size=16, return_logits=True, **SETTINGS
    )
    requests = [module.base_sampler_lib.SamplingRequest(prompt=PROMPTS[0])] * 1000
    server = module.VanillaSampler("server", config, model, VOCAB)
    responses = asyncio.run(server.sample(requests, forbidden_tokens=[0, 1, 2]))
    logits = np.array(responses[0].logits[0])
    logits[:3] = -np.inf
    assert draws == [SETTINGS] * 2
    assert_follows_the_settings([x.token_ids for x in responses], logits)


def test_the_sampler_of_its_gemma(install, draws):
    gemma = tunix.gemma_sampler.Sampler(tunix.tiny_model("gemma2", 22), VOCAB, cache_size=16)
    expected = gemma(PROMPTS, 6).text
    install()
    settings = {"temperature": 0.7, "top_p": 0.9, "top_k": 1}
    assert gemma(PROMPTS, 6, **settings).text == expected
    assert draws == [settings] * 2


def test_nan_weights_give_token_0_and_a_nan_log_probability(model, install):
    nnx.update(model, jax.tree.map(lambda x: x * np.nan, nnx.state(model, nnx.Param)))
    install()
    output = generate(model, PROMPTS, 6, temperature=1.0, top_p=0.9, return_logprobs=True)
    np.testing.assert_array_equal(output.tokens, np.zeros((2, 6)))
    assert np.isnan(output.logprobs).all()


def test_a_draws_log_probability_has_tunixs_gradient():
    def gradient(sample_top_p):
        def total(logits):
            return sample_top_p(logits, jax.random.key(0), 0.7, 1.0, None, True)[1].sum()

        return jax.grad(total)(support.normal(4, 1, 50))

    expected = gradient(sampler.sample_top_p)
    np.testing.assert_allclose(gradient(adapter.sample_top_p), expected, atol=1e-5)


@pytest.mark.parametrize("return_logprobs", [False, True])
@pytest.mark.parametrize(("top_p", "top_k"), [(1.0, None), (0.9, None), (1.0, 50)])
def test_a_draw_takes_no_more_memory_than_tunixs(top_p, top_k, return_logprobs):
    def scratch(sample_top_p):
        def step(logits, key):
            return sample_top_p(logits.astype("float32"), key, 0.7, top_p, top_k, return_logprobs)

        logits = jax.ShapeDtypeStruct((64, 1, 32768), "bfloat16")
        return support.scratch_bytes(step, logits, jax.random.key(0))

    assert scratch(adapter.sample_top_p) <= scratch(sampler.sample_top_p)
