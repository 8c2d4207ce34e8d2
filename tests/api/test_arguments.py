"""Arguments as people write them give what their clean forms give."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import assert_close, assert_same, key, keys, normal, oracle

from jax_sample import (
    filter_logits,
    log_prob,
    pack_bitmask,
    random_sample,
    sample,
    sample_with_logprobs,
    verify_draft,
)

LOGITS = normal(3, 50, scale=1)
ALLOWED = np.random.default_rng(0).random((3, 50)) < 0.5
TEMPERATURE = np.float32([0.1, 1, 9])
TOKENS = np.int32(ALLOWED.argmax(-1))

FUNCTIONS = {
    "sample": functools.partial(sample, key(0), LOGITS),
    "filter_logits": functools.partial(filter_logits, LOGITS),
    "sample_with_logprobs": functools.partial(
        sample_with_logprobs, key(0), LOGITS, kind="filtered"
    ),
    "log_prob": functools.partial(log_prob, LOGITS, TOKENS, kind="filtered"),
}

# The argument's name, the way that it was written, and its clean form.
SPELLINGS = {
    "no temperature": ("temperature", None, 1),
    "a whole float": ("top_k", 40.0, 40),
    "whole NumPy floats": ("top_k", np.float32([40, 33, 50]), np.int32([40, 33, 50])),
    "a huge whole float": ("top_k", 1e30, None),
    "a column": ("temperature", TEMPERATURE[:, None], TEMPERATURE),
    "a traced column": ("temperature", jnp.asarray(TEMPERATURE[:, None]), TEMPERATURE),
    "a list with a JAX array": ("temperature", [jnp.float32(0.1), 1, 9], TEMPERATURE),
    "unsigned words": ("bitmask", oracle.pack(ALLOWED).view(np.uint32), oracle.pack(ALLOWED)),
    "booleans": ("bitmask", ALLOWED, oracle.pack(ALLOWED)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_spelling_gives_the_clean_forms_result(function, spelling):
    name, written, clean = SPELLINGS[spelling]
    assert_same(FUNCTIONS[function](**{name: written}), FUNCTIONS[function](**{name: clean}))


def test_random_sample_takes_them_too():
    random_val = np.float32([0.3, 0.6, 0.9])
    assert_same(
        random_sample(LOGITS, random_val[:, None], None, 40.0, None),
        random_sample(LOGITS, random_val, top_k=40),
    )


@pytest.mark.parametrize("ones", [(1,), (1, 1)])
def test_verify_draft_takes_them_too(ones):
    target, allowed = np.stack([LOGITS, -LOGITS], 1), np.stack([ALLOWED, ~ALLOWED], 1)
    verify = functools.partial(verify_draft, key(0), target, TOKENS[:, None])
    assert_same(
        verify(temperature=TEMPERATURE.reshape(3, *ones), bitmask=allowed),
        verify(temperature=TEMPERATURE, bitmask=oracle.pack(allowed)),
    )


def test_a_list_that_holds_a_tracer():
    draw = jax.jit(lambda k: FUNCTIONS["sample"](top_k=[k, 1, 1]))
    assert_same(draw(np.int32(1)), LOGITS.argmax(-1))


def test_keys_that_rows_share_along_an_axis(implementation):
    logits, words = normal(3, 4, 50, scale=1), keys(0, 3)
    tokens = sample(words[:, None], logits, implementation=implementation)
    assert_same(tokens, support.categorical(words, logits))
    tokens = sample(words[None], logits.swapaxes(0, 1), implementation=implementation)
    assert_same(np.array(tokens).T, support.categorical(words, logits))


@pytest.mark.parametrize("shape", [(1,), (3, 32), (2, 3, 65), (0, 40), (3, 0)])
def test_pack_bitmask(shape):
    allowed = np.random.default_rng(0).random(shape) < 0.7
    packed = pack_bitmask(allowed)
    assert (packed.dtype, packed.shape) == (np.int32, (*shape[:-1], -(-shape[-1] // 32)))
    assert_same(packed, oracle.pack(allowed))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_integer_for_each_token_is_not_taken_for_packed_words(function):
    with pytest.raises(ValueError, match=r"bitmask is int32\[3, 50\].*pack_bitmask"):
        FUNCTIONS[function](bitmask=ALLOWED.astype(np.int32))


def test_one_word_is_a_mask_for_one_token():
    assert_same(sample(key(0), LOGITS[:2, :1], bitmask=np.int32([[1], [0]])), np.array([0, -1]))


def test_a_symbolic_vocabulary_is_refused_by_name():
    logits = jax.ShapeDtypeStruct(jax.export.symbolic_shape("3, vocab"), jnp.float32)
    with pytest.raises(ValueError, match=r"logits has shape \(3, vocab\).*symbolic"):
        jax.eval_shape(sample, key(0), logits)


def test_a_symbolic_draft_length():
    verify = jax.jit(functools.partial(verify_draft, top_k=9, implementation="xla"))
    given = keys(0, 3), normal(3, 3, 50), np.stack([TOKENS] * 2, 1), normal(3, 2, 50, seed=1)
    shapes = jax.export.symbolic_args_specs(given, ("_, _", "_, k + 1, _", "_, k", "_, k, _"))
    assert_same(jax.export.export(verify)(*shapes).call(*given), verify(*given))


@pytest.mark.parametrize("temperature", [1e38, 3.4e38])
def test_a_huge_temperature(implementation, temperature):
    logits = np.float32([temperature, 0, -temperature])
    filtered = filter_logits(logits, temperature=temperature, implementation=implementation)
    assert_close(np.array(filtered), [0, -1, -2])
    logprob = log_prob(
        logits, 2, kind="tempered", temperature=temperature, implementation=implementation
    )
    assert_close(np.array(logprob), oracle.log_softmax(np.array([0, -1, -2]))[2])
