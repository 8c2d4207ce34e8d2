"""The keras-hub adapter in `CausalLM.generate`'s loop, with a tiny GPT-2."""

import json
import os

import jax
import numpy as np
import pytest
import scipy.special
import support
from documented import run_snippet

import jax_sample

os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras")
keras_hub = pytest.importorskip("keras_hub")
Sampler = pytest.importorskip("jax_sample.adapters.keras_hub").Sampler

SETTINGS = {"temperature": 2.0, "top_k": 8, "top_p": 0.8, "min_p": 0.01}
PROMPTS = np.int32([[3, 1, 4], [15, 9, 26]])


@pytest.fixture
def model():
    backbone = keras_hub.models.GPT2Backbone(
        50, num_layers=1, num_heads=2, hidden_dim=16, intermediate_dim=32, max_sequence_length=16
    )
    model, rng = (
        keras_hub.models.GPT2CausalLM(backbone, preprocessor=None),
        np.random.default_rng(0),
    )
    model.set_weights([rng.normal(0, 0.8, x.shape) for x in model.get_weights()])
    return model


def generate(model, prompts, steps):
    tokens = np.pad(prompts, [(0, 0), (0, steps)])
    inputs = {"token_ids": tokens, "padding_mask": tokens > 0}
    return np.array(model.generate(inputs, stop_token_ids=None)["token_ids"][:, -steps:])


def test_greedy_text_is_keras_hubs(model):
    model.compile(sampler="greedy")
    expected = generate(model, PROMPTS, 8)
    assert len(np.unique(expected)) > 2
    model.compile(sampler=Sampler(temperature=0))
    np.testing.assert_array_equal(generate(model, PROMPTS, 8), expected)


def test_the_distribution_is_that_of_the_logits(model):
    logits = model({"token_ids": PROMPTS, "padding_mask": PROMPTS > 0})[0, -1]
    probabilities = scipy.special.softmax(jax_sample.filter_logits(logits, **SETTINGS))
    assert 1 < np.count_nonzero(probabilities) < 8
    model.compile(sampler=Sampler(**SETTINGS, seed=1))
    first, second = (generate(model, PROMPTS[:1].repeat(2000, 0), 1) for _ in range(2))
    support.assert_distributed(first, probabilities)
    assert (first != second).mean() > 0.3


def test_it_saves_and_loads(model):
    sampler = Sampler(**SETTINGS, seed=7)
    stored = json.dumps(keras_hub.samplers.serialize(sampler))
    loaded = keras_hub.samplers.get(json.loads(stored))
    assert loaded.get_config() == SETTINGS | {"seed": 7}
    texts = []
    for each in (sampler, loaded):
        model.compile(sampler=each)
        texts.append(generate(model, PROMPTS, 8))
    np.testing.assert_array_equal(*texts)


def test_nan_weights_give_token_0(model):
    model.set_weights([x * np.nan for x in model.get_weights()])
    run_snippet("keras-hub", causal_lm=model)
    assert isinstance(model.sampler, Sampler)
    assert not generate(model, PROMPTS, 8).any()


def test_real_probabilities_are_not_taken_for_logits():
    probabilities = np.tile(np.float32([0.7, 0.2, 0.1, 0]), (4000, 1))
    tokens = Sampler(temperature=5, seed=0).get_next_token(probabilities)
    support.assert_distributed(tokens, probabilities[0])


def test_it_takes_any_default_kind_of_key():
    with jax.default_prng_impl("rbg"):
        assert Sampler(top_k=1).get_next_token(np.float32([[0.1, 0.9]])) == 1


def test_mistakes_are_refused_at_once(monkeypatch):
    with pytest.raises(ValueError, match="min_p is 2"):
        Sampler(min_p=2)
    monkeypatch.setattr(keras.config, "backend", lambda: "tensorflow")
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=jax"):
        Sampler()


@pytest.mark.parametrize(
    ("own", "settings"),
    [
        ("greedy", {"temperature": 0}),
        ("random", {}),
        ("top_k", {"top_k": 5}),
        ("top_p", {"top_p": 0.1}),
    ],
)
def test_the_memory_of_a_draw_beside_keras_hubs(own, settings):
    def scratch(sampler):
        def step(hidden, table):
            with keras.StatelessScope():
                return sampler.get_next_token(sampler.compute_probabilities(hidden @ table.T))

        hidden, table = (jax.ShapeDtypeStruct((rows, 16), "bfloat16") for rows in (64, 32768))
        return support.scratch_bytes(step, hidden, table)

    # The CPU's matmul gives float32, which those two read, and a kernel needs it rounded.
    documented_copy = 2 * 64 * 32768 if own in ("greedy", "top_k") else 0
    assert scratch(Sampler(**settings)) <= scratch(keras_hub.samplers.get(own)) + documented_copy
