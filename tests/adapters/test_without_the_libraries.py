"""What can be checked of the adapters where their libraries are not installed."""

import subprocess
import sys

import jax
import numpy as np
import pytest
import scipy.special
import support

from jax_sample.adapters import maxtext, tunix

# A row with a NaN, one with nothing allowed, and one with two tokens.
ROWS = np.float32([[1, np.nan, 2], [-np.inf] * 3, [-np.inf, 0, np.log(3)]])[:, None]


def test_no_library_is_imported_until_its_adapter_is():
    code = (
        "import sys, jax_sample.adapters.maxtext, jax_sample.adapters.tunix\n"
        "assert not {'gemma', 'keras', 'keras_hub', 'maxtext', 'tunix'} & set(sys.modules)"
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


def test_tunixs_scores_stay_finite():
    """Its losses multiply padding by 0, which a NaN or an infinity would survive."""
    ids = np.tile(np.int32([0, 2, -1]), (3, 1, 1))

    def total(logits):
        scores = tunix.selective_log_softmax(logits, ids), tunix.compute_entropy_from_logits(logits)
        return scores[0].sum() + scores[1].sum(), scores

    gradient, (logprobs, entropy) = jax.grad(total, has_aux=True)(ROWS)
    support.assert_close(logprobs[:, 0], [[0, 0, 0], [0, 0, 0], [-1e9, np.log(0.75), 0]])
    support.assert_close(entropy[:, 0], [0, 0, scipy.special.entr([0.25, 0.75]).sum()])
    assert np.isfinite(gradient).all()
    assert np.array(gradient).any((1, 2)).tolist() == [False, False, True]
