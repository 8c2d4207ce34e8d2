"""What can be checked of the adapters where their libraries are not installed."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest
import scipy.special
import support
from jax.sharding import AxisType
from support import meshes

from jax_sample.adapters import maxtext, tunix

# A row with a NaN, one with nothing allowed, and one with two tokens.
ROWS = np.float32([[1, np.nan, 2], [-np.inf] * 3, [-np.inf, 0, np.log(3)]])[:, None]


def test_no_library_is_imported_until_its_adapter_is():
    code = (
        "import sys, jax_sample.adapters.maxtext, jax_sample.adapters.tunix\n"
        "assert not {'flax', 'gemma', 'keras', 'maxtext', 'tunix'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_bad_row_gives_token_0():
    key = support.key(0)
    assert maxtext.sampling(ROWS, None, "greedy").tolist() == [[0], [0], [2]]
    assert maxtext.sampling(ROWS, key, "nucleus", nucleus_topp=0.5).tolist() == [[0], [0], [2]]
    assert tunix.sample_top_p(ROWS, key, 1.0, 0.5, None)[0].tolist() == [0, 0, 2]
    tokens, logprobs = tunix.sample_top_p(ROWS, key, 1.0, 0.5, 0, return_logprobs=True)
    assert tokens.tolist() == [0, 0, 2]
    support.assert_close(logprobs, [np.nan, np.nan, np.log(0.75)])


def test_maxtext_ignores_the_placeholders_of_unused_settings():
    tokens = maxtext.sampling(ROWS[2:], support.key(0), "topk", topk=1, nucleus_topp=-1)
    assert tokens.tolist() == [[2]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["beam"], "algorithm is 'beam'"),
        (["topk"], "topk is 0"),
        (["composite", 5], "nucleus_topp is 0"),
        (["nucleus", 0, -1], "top_p is -1"),
    ],
)
def test_maxtext_refuses_what_its_own_function_does(arguments, message):
    with pytest.raises(ValueError, match=message):
        maxtext.sampling(ROWS, support.key(0), *arguments)


def test_tunixs_scores_of_a_bad_row_are_finite_and_not_certain():
    """Its losses multiply padding by 0, which a NaN or an infinity would survive."""
    ids = np.tile(np.int32([0, 2, -1]), (3, 1, 1))

    def total(logits):
        scores = tunix.selective_log_softmax(logits, ids), tunix.compute_entropy_from_logits(logits)
        return scores[0].sum() + scores[1].sum(), scores

    gradient, (logprobs, entropy) = jax.grad(total, has_aux=True)(ROWS)
    uniform = [-np.log(3), -np.log(3), 0]
    support.assert_close(logprobs[:, 0], [uniform, uniform, [-1e9, np.log(0.75), 0]])
    support.assert_close(entropy[:, 0], [*np.log([3, 3]), scipy.special.entr([0.25, 0.75]).sum()])
    assert np.isfinite(gradient).all()
    assert np.array(gradient).any((1, 2)).tolist() == [False, False, True]


def tunixs_scores(logits, ids):
    return tunix.selective_log_softmax(logits, ids), tunix.compute_entropy_from_logits(logits)


@pytest.mark.usefixtures("_on_the_cpu")
def test_the_adapters_take_a_vocabulary_that_an_explicit_axis_splits():
    def everything(logits, ids):
        draws = [tunix.sample_top_p(logits, key, 0.7, p, None, True) for p in (1.0, 0.9)]
        tokens = maxtext.sampling(logits, key, "nucleus", nucleus_topp=0.9)
        gradient = jax.grad(lambda x: sum(tunixs_scores(x, ids)).sum())(logits)
        chosen = maxtext.log_prob_of_chosen_token(logits, tokens)
        return tunixs_scores(logits, ids), gradient, draws, tokens, chosen

    key, logits, ids = support.key(0), support.normal(2, 3, 64), np.int32([[1, 40, 63], [0, 9, 33]])
    expected = jax.jit(everything)(logits, ids)
    with jax.set_mesh(meshes.make_mesh(AxisType.Explicit, fsdp=2, tp=4)):
        split = jax.device_put((logits, ids), (jax.P("fsdp", None, "tp"), jax.P("fsdp")))
        got = jax.jit(everything)(*split)
    meshes.assert_agree(got, expected)


@pytest.mark.parametrize(
    "function",
    [tunixs_scores, lambda x, _: tunix.sample_top_p(x, jax.random.key(0), 0.7, 1, 0, True)],
    ids=["scores", "unfiltered draw"],
)
def test_on_a_gpu_xla_is_left_to_fuse_tunixs_casts(function):
    """A kernel or a barrier would have it store a copy that tunix's own code does without."""
    arguments = support.normal(2, 3, 64, dtype=jax.numpy.bfloat16), np.zeros((2, 3), np.int32)
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert "@jax_sample" not in lowered
    assert not re.search("optimization_barrier.*bf16", lowered)
    assert support.custom_calls(function, *arguments, platform="cpu")
