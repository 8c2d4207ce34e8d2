"""Errors at trace time that name the argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sample

KEY = np.zeros(2, np.uint32)
LOGITS = np.zeros((2, 3, 40), np.float32)
TOKENS = np.zeros((2, 3), np.int32)

GOOD = {
    "sample": {"key": KEY, "logits": LOGITS},
    "sample_with_logprobs": {"key": KEY, "logits": LOGITS, "kind": "raw"},
    "log_prob": {"logits": LOGITS, "tokens": TOKENS, "kind": "raw"},
    "top_tokens": {"logits": LOGITS, "n": 2},
    "score": {"logits": LOGITS, "tokens": TOKENS, "kind": "raw"},
    "random_sample": {"logits": LOGITS, "random_val": 0.5},
    "apply_penalties": {"logits": LOGITS, "output_counts": np.zeros(40, np.int32)},
    "verify_draft": {"key": KEY, "target_logits": LOGITS, "draft_tokens": TOKENS[:, :2]},
    "workspace_size": {"shape": (2, 3), "dtype": np.float32},
    "pack_bitmask": {"allowed": LOGITS > 0},
}

BAD = {
    "sample": {
        "logits": [
            LOGITS.astype(np.int32),
            np.zeros((), np.float32),
            np.zeros((2, 0), np.float32),
            [1.0],
            None,
        ],
        "key": [0, np.zeros(2, np.int32), np.zeros(3, np.uint32), np.zeros((2, 2), np.uint32)],
        "temperature": [
            -1,
            -1e-60,
            np.nan,
            [[1], [1, 2]],
            "hot",
            1j,
            True,
            np.ones(2),
            np.ones(3),
            np.ones((2, 2)),
            np.array([[1], [-1]]),
        ],
        "top_k": [np.inf, np.nan, 2.5, [1, [2]], True, "5", np.ones(3, int)],
        "top_p": [-0.1, np.nan],
        "min_p": [-0.1, 1.1, np.nan],
        "bitmask": [
            np.zeros(2, np.int16),
            np.zeros(39, bool),
            np.zeros(40, np.int32),
            np.zeros((3, 2), np.int32),
            np.zeros((2, 2, 2), np.int32),
            np.zeros((), np.int32),
            5,
        ],
        "replace": [None, "no"],
        "temperature_last": ["yes", None],
        "shape": [5, (5,), (3, 2), (-1, 2, 3), (1.5, 2, 3), (2**31, 2, 3)],
        "mode": ["highest", "LOW", 1],
        "vocab_axis": ["model", 0.5],
        "implementation": ["cuda", 3],
    },
    "sample_with_logprobs": {"kind": ["processed", None], "top_n": [-1, 41, 1.0, True]},
    "log_prob": {"kind": ["logits"], "tokens": [TOKENS.astype(np.float32), TOKENS[0], TOKENS.T, 3]},
    "top_tokens": {"n": [-1, 41, 2.0]},
    "score": {
        "kind": [None],
        "top_n": [41],
        "tokens": [TOKENS.astype(np.float32), TOKENS[0], TOKENS.T, TOKENS[..., None, None]],
    },
    "random_sample": {
        "logits": [jax_sample.Logits(LOGITS)],
        "random_val": [-0.1, 1.5, np.nan, None, np.zeros(2)],
        "index_dtype": [np.float32, bool, "word"],
    },
    "apply_penalties": {
        "output_counts": [LOGITS, TOKENS, np.zeros((3, 40), int), None],
        "prompt_mask": [np.zeros(40, int), np.zeros(39, bool)],
        "repetition": [0, -1, 1e-50, 1e-40, 1e40, np.nan, np.ones(2)],
        "presence": [np.nan],
        "frequency": [np.inf, 1e40],
    },
    "verify_draft": {
        "target_logits": [LOGITS[0, 0], LOGITS[:, :0], TOKENS],
        "draft_tokens": [TOKENS, TOKENS[:1, :2], np.zeros((2, 2), np.float32)],
        "draft_logits": [LOGITS, np.zeros((2, 2, 41), np.float32)],
        "temperature": [np.full((2, 3), 0.5)],
        "bitmask": [np.zeros((2, 2), np.int32), np.zeros((2, 2, 2), np.int32)],
    },
    "pack_bitmask": {"allowed": [TOKENS, np.array(True), [True]]},
    "workspace_size": {
        "shape": [(), (2, 0), 5],
        "dtype": [np.int8, "word"],
        "implementation": ["sort"],
    },
}


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (f, name, value)
        for f, names in BAD.items()
        for name, values in names.items()
        for value in values
    ],
)
def test_the_error_names_the_argument(function, name, value):
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b.*(must|need)"):
        getattr(jax_sample, function)(**GOOD[function] | {name: value})


@pytest.mark.parametrize("function", GOOD)
def test_the_good_arguments_are_good(function):
    assert jax.tree.leaves(getattr(jax_sample, function)(**GOOD[function]))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("values", {"values": TOKENS}),
        ("head", {"head": np.zeros((39, 5), np.float32)}),
        ("head", {"head": np.zeros(40, np.float32)}),
        ("dtype", {"dtype": jnp.bfloat16}),
        ("dtype", {"head": np.zeros((40, 5), np.float32), "dtype": np.int8}),
        *(("vocab_size", {"vocab_size": size}) for size in (0, 41, 5.0, jnp.int32(5))),
        *(("soft_cap", {"soft_cap": cap}) for cap in (0, -1, np.inf, np.nan, True, jnp.float32(5))),
        *(("allowed", {"allowed": x}) for x in (LOGITS > 0, TOKENS, 3, [[1], [1, 2]])),
        *(("bias", {"bias": x}) for x in ({1: 2.0}, ([1], [1.0, 2.0]), ([1.5], [1]), ([1], ["a"]))),
        ("penalties", {"penalties": {"presence": 1}}),
        ("output_tokens", {"penalties": jax_sample.Penalties(TOKENS, presence=1)}),
        ("prompt_tokens", {"penalties": jax_sample.Penalties([1], [0.5], presence=1)}),
        ("repetition", {"penalties": jax_sample.Penalties([1], repetition=0)}),
    ],
)
def test_the_error_names_the_field_of_logits(name, fields):
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b.*must"):
        jax_sample.sample(KEY, jax_sample.Logits(**{"values": LOGITS} | fields))


def test_log_prob_sends_k_tokens_a_row_to_score():
    with pytest.raises(ValueError, match="use score"):
        jax_sample.log_prob(LOGITS, np.zeros((2, 3, 5), np.int32), kind="raw")


def test_a_traced_top_k_must_be_an_integer():
    with pytest.raises(TypeError, match="top_k is float32"):
        jax.jit(lambda k: jax_sample.sample(KEY, LOGITS, top_k=k))(np.float32(2))


def test_a_vocabulary_of_2_to_the_31():
    with pytest.raises(ValueError, match=r"logits has shape \(2147483648,\)"):
        jax.eval_shape(jax_sample.sample, KEY, jax.ShapeDtypeStruct((2**31,), jnp.bfloat16))


def test_only_the_contract_is_exported():
    # The subpackage is an attribute only once something has imported it.
    public = {name for name in dir(jax_sample) if not name.startswith("_")} - {"adapters"}
    others = {"filter_logits", "Logits", "Penalties", "export_checks"}
    others |= {"sum_loss", "kl_divergence", "js_divergence"}  # Their own files have bad input.
    others |= {"verify_draft_with_logprobs", "verify_tree"}
    assert public == set(jax_sample.__all__) == {*GOOD, *others}
