"""The configs and the comparison that `Sampler`'s tests share, with transformers and without."""

import numpy as np
import scipy.special

SAMPLING = {"do_sample": True, "top_k": 0}


def single_fields(firsts, seconds):
    """Each rule by itself. Its tokens are from these lists, which the text is likely to hold."""
    pairs = [[a, b] for a, b in zip(firsts, seconds, strict=True)]
    ends = {"eos_token_id": firsts[::2]}
    return {
        "temperature": {"temperature": 0.7},
        "top_k": {"top_k": 20},
        "top_p": {"top_p": 0.9},
        "min_p": {"min_p": 0.05},
        "typical_p": {"typical_p": 0.6},
        "epsilon_cutoff": {"epsilon_cutoff": 0.02},
        "eta_cutoff": {"eta_cutoff": 0.003},
        "top_h": {"top_h": 0.6},
        "repetition_penalty": {"repetition_penalty": 1.3},
        "unigrams": {"no_repeat_ngram_size": 1},
        "trigrams": {"no_repeat_ngram_size": 3},
        "bad_words_ids": {
            "bad_words_ids": [*pairs, *([b, a, a] for a, b in pairs), [firsts[0]], [firsts[1]]],
            **ends,
        },
        "sequence_bias": {
            "sequence_bias": [
                *([[b], 9.0] for b in seconds),
                *([[b], 1.5] for b in seconds),  # Of two for one sequence, the last counts.
                *([[a, b], -2.5] for a, b in pairs),
                *([[a, a, b], 4.0] for a, b in pairs),
            ]
        },
        "suppress_tokens": {"suppress_tokens": seconds[::2]},
        "begin_suppress_tokens": {"begin_suppress_tokens": seconds[1::2]},
        "min_length": {"min_length": 8, **ends},
        "min_new_tokens": {"min_new_tokens": 2, **ends},
    }


def combinations(firsts, seconds):
    single = single_fields(firsts, seconds)

    def of(*names, **fields):
        return {k: x for name in names for k, x in single[name].items()} | fields

    late = ("typical_p", "epsilon_cutoff", "eta_cutoff")
    return {
        "usual": of("temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
        "late filters on the row": of(*late, top_p=0.97, temperature=1.2, epsilon_cutoff=2e-3),
        "late filters on a list": of(*late, top_k=50, eta_cutoff=0.2, typical_p=0.9),
        "top_h before top_k": of("top_h", "top_p", top_k=4, temperature=1.5),
        "a bias before the penalty": of("sequence_bias", repetition_penalty=0.8),
        "min_new_tokens replaces min_length": of("min_length", min_new_tokens=0),
        "everything": of(*single, top_h=0.95, temperature=1.4, typical_p=0.9),
    }


NAMES = [*single_fields([0, 1], [2, 3]), *combinations([0, 1], [2, 3])]


def named(name, firsts, seconds):
    return SAMPLING | (single_fields(firsts, seconds) | combinations(firsts, seconds))[name]


def assert_same_distribution(ours, theirs):
    """But for a constant in each row. Rounding and ties may move a cut among very rare tokens."""
    ours, theirs = (np.float64(x).reshape(-1, x.shape[-1]) for x in (ours, theirs))
    for at, (got, wanted) in enumerate(zip(ours, theirs, strict=True)):
        kept, to_keep = got > -np.inf, wanted > -np.inf
        assert abs(kept.sum() - to_keep.sum()) <= to_keep.sum() // 500, at
        assert np.ptp(got[kept & to_keep] - wanted[kept & to_keep]) < 1e-4, at
        assert np.abs(scipy.special.softmax(got) - scipy.special.softmax(wanted)).sum() < 2e-4, at
