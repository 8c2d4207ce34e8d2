"""The gemma adapter in `gm.text.Sampler`'s loop, with that library's own tiny model."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import support
from documented import run_snippet

import jax_sample

gm = pytest.importorskip("gemma.gm")
adapter = pytest.importorskip("jax_sample.adapters.gemma")

MODEL, TOKENIZER = gm.testing.DummyGemma(dtype=jnp.float32), gm.testing.DummyTokenizer()
PROMPTS = ["hello world", "My name is"]


@pytest.fixture(scope="module")
def params():
    """Larger than at initialisation, so that the text depends on the prompt and does not repeat."""
    shapes = jax.eval_shape(MODEL.init, jax.random.key(0), jnp.zeros((1, 3), jnp.int32))["params"]
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.float32(rng.normal(0, 0.3, x.shape)), shapes)


def generate(params, sampling, prompts, steps):
    sampler = gm.text.Sampler(
        model=MODEL,
        params=params,
        tokenizer=TOKENIZER,
        sampling=sampling,
        forbidden_tokens=[0, 1, 2],  # so that no text ends early
        cache_length=16,
        max_out_length=8,
        pad_length=None,
    )
    output = sampler.sample(prompts, max_new_tokens=steps, rng=0, return_state=True)
    return output.text, np.array(output.state.predicted_tokens[:, :steps])


def test_greedy_text_is_gemmas(params):
    expected, tokens = generate(params, gm.text.Greedy(), PROMPTS, 8)
    assert len(np.unique(tokens)) > 2
    assert generate(params, adapter.Sampling(temperature=0), PROMPTS, 8)[0] == expected


def test_without_filters_a_seed_keeps_its_text(params):
    expected, _ = generate(params, gm.text.RandomSampling(temperature=2.0), PROMPTS, 8)
    assert generate(params, adapter.Sampling(temperature=2.0), PROMPTS, 8)[0] == expected


def test_the_distribution(params):
    settings = {"temperature": 3.0, "top_k": 6, "top_p": 0.8, "min_p": 0.01}
    _, tokens = generate(params, adapter.Sampling(**settings), PROMPTS[:1] * 1000, 1)
    prompt = jnp.array([TOKENIZER.encode(PROMPTS[0], add_bos=True)])
    logits = jax.jit(MODEL.apply)({"params": params}, prompt).logits[0, -1].at[:3].set(-jnp.inf)
    probabilities = scipy.special.softmax(jax_sample.filter_logits(logits, **settings))
    assert 1 < np.count_nonzero(probabilities) < 6
    support.assert_distributed(tokens, probabilities)


def test_nan_weights_give_padding(params):
    broken = jax.tree.map(lambda x: x * jnp.nan, params)
    text, tokens = generate(broken, adapter.Sampling(temperature=0), PROMPTS, 8)
    assert not tokens.any()
    assert text[0].split() == ["<pad>"] * 8


def test_the_documented_lines(params, monkeypatch):
    # A real model names its tokenizer, which would be a download.
    with_tokenizer = functools.partial(gm.text.Sampler, tokenizer=TOKENIZER)
    monkeypatch.setattr(gm.text, "Sampler", with_tokenizer)
    sampler = run_snippet("gemma", model=MODEL, params=params)["sampler"]
    assert isinstance(sampler.sampling, adapter.Sampling)


def test_a_bad_setting_is_refused_at_once():
    with pytest.raises(ValueError, match="top_p is -1"):
        adapter.Sampling(top_p=-1)


@pytest.mark.parametrize(
    ("own", "settings"),
    [
        (gm.text.Greedy(), {"temperature": 0}),
        (gm.text.RandomSampling(temperature=0.7), {"temperature": 0.7}),
        (gm.text.TopkSampling(k=50), {"top_k": 50}),
        (gm.text.TopPSampling(p=0.9), {"top_p": 0.9}),
    ],
    ids=["greedy", "random", "top-k", "top-p"],
)
def test_the_memory_of_a_draw_beside_gemmas(own, settings):
    def scratch(sampling):
        def step(hidden, table, key):
            return sampling.get_next_tokens(jnp.tanh(hidden @ table.T / 30) * 30, key)

        hidden, table = (jax.ShapeDtypeStruct((rows, 16), "bfloat16") for rows in (64, 32768))
        return support.scratch_bytes(step, hidden, table, jax.random.key(0))

    # XLA fuses the cap into an argmax, but stores its 16-bit result for a kernel.
    documented_copy = 2 * 64 * 32768 if isinstance(own, gm.text.Greedy) else 0
    assert scratch(adapter.Sampling(**settings)) <= scratch(own) + documented_copy
