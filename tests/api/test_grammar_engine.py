"""`bitmask`, on masks that llguidance really writes."""

import itertools
import json
import re
import string

import jax
import numpy as np
import pytest
import support

import jax_sample

llguidance = pytest.importorskip("llguidance")
llguidance_numpy = pytest.importorskip("llguidance.numpy")

PAIRS = itertools.product(string.ascii_lowercase + string.digits + '":,', repeat=2)
TOKENS = [bytes([byte]) for byte in range(256)] + ["".join(pair).encode() for pair in PAIRS]
END = len(TOKENS)
VOCAB = END + 1  # 1,778, which leaves the mask's last word part empty.


class Vocabulary:
    """What llguidance needs of a tokenizer. It is made here so that the tests need no network."""

    tokens = (*TOKENS, b"<end>")
    eos_token_id = END
    bos_token_id = None
    special_token_ids = (END,)

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


@pytest.fixture(scope="module")
def tokenizer():
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(Vocabulary()))


def regex_matcher(tokenizer, pattern, written=b""):
    matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_regex(pattern))
    assert matcher.consume_tokens(list(written))
    return matcher


def next_bitmask(matchers):
    bitmask = llguidance_numpy.allocate_token_bitmask(len(matchers), VOCAB)
    for row, matcher in enumerate(matchers):
        llguidance_numpy.fill_next_token_bitmask(matcher, bitmask, row)
    return bitmask


def masked(logits, bitmask):
    bits = np.unpackbits(bitmask.astype("<i4").view(np.uint8), axis=-1, bitorder="little")
    bits = np.pad(bits, [(0, 0), (0, logits.shape[-1])])[:, : logits.shape[-1]]
    return np.where(bits, logits, np.float32(-np.inf))


def random_logits(rows, vocab, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, vocab)).astype(np.float32)


@pytest.fixture(scope="module")
def bitmask(tokenizer):
    states = [("[0-9]+", b""), ("[a-z]+", b"a"), ("[^x]*", b""), ("yes|no", b""), ("no", b"no")]
    return next_bitmask([regex_matcher(tokenizer, *state) for state in states])


@pytest.mark.parametrize("pattern", ["[0-9]+", "[a-f]+", "[?_a-z]+"])
def test_kept_tokens_are_those_that_the_grammar_allows(tokenizer, pattern, implementation):
    """The expectation comes from the pattern and not from the bits. ? and _ are sign bits."""
    bitmask = next_bitmask([regex_matcher(tokenizer, pattern)])
    filtered = jax_sample.filter_logits(
        random_logits(1, VOCAB), bitmask=bitmask, implementation=implementation
    )
    allowed = [index for index, text in enumerate(TOKENS) if re.fullmatch(pattern.encode(), text)]
    assert np.flatnonzero(np.isfinite(filtered)).tolist() == allowed


@pytest.mark.parametrize("vocab", [VOCAB, 1792, 2048], ids=["exact", "whole words", "padded"])
def test_tokens_are_categoricals_on_the_masked_logits(bitmask, vocab, implementation):
    logits = random_logits(len(bitmask), vocab)
    logits[:, VOCAB:] = 100  # Padding would win every draw that it was let into.
    shape = (64, len(logits))
    tokens = jax_sample.sample(
        support.key(0), logits, bitmask=bitmask, shape=shape, implementation=implementation
    )
    allowed_logits = np.broadcast_to(masked(logits, bitmask), (*shape, vocab))
    np.testing.assert_array_equal(tokens, support.categorical(support.key(0), allowed_logits))
    assert np.max(tokens) < VOCAB


def test_top_k_counts_allowed_tokens_as_llguidance_masks_them(bitmask, implementation):
    logits = random_logits(len(bitmask), 2048)
    filtered = jax_sample.filter_logits(
        logits, top_k=5, bitmask=bitmask, implementation=implementation
    )
    expected = logits.copy()
    llguidance_numpy.apply_token_bitmask_inplace(expected, bitmask)
    kept = np.isfinite(expected) & (expected >= np.sort(expected)[:, -5:-4])
    np.testing.assert_array_equal(np.isfinite(filtered), kept)


def test_random_logits_write_json_of_the_schema(tokenizer, implementation):
    schema = {
        "type": "object",
        "properties": {
            "id": {"type": "integer", "minimum": 10, "maximum": 999},
            "tag": {"type": "string", "pattern": "^[a-z]{3,6}$"},
        },
        "required": ["id", "tag"],
        "additionalProperties": False,
    }
    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
    matchers = [llguidance.LLMatcher(tokenizer, grammar) for _ in range(8)]
    texts = [b""] * len(matchers)
    for step in range(len('{"id":999,"tag":"abcdef"}')):
        tokens = jax_sample.sample(
            jax.random.key(step),
            random_logits(len(matchers), 2048, seed=step),
            top_p=0.9,
            bitmask=next_bitmask(matchers),
            implementation=implementation,
        )
        for row, token in enumerate(tokens.tolist()):
            if token != END:
                assert matchers[row].consume_token(token)
                texts[row] += TOKENS[token]

    assert len(set(texts)) == len(texts)
    for record in map(json.loads, texts):
        assert list(record) == ["id", "tag"]
        assert 10 <= record["id"] <= 999
        assert re.fullmatch("[a-z]{3,6}", record["tag"])
