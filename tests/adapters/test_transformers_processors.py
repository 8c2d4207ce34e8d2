"""Kept sets, a bias and penalties, against Hugging Face transformers' own processors."""

import functools

import numpy as np
import pytest
import support

import jax_sample

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOLERANCE = 1e-5


@pytest.fixture(params=["peaked", "flat", "tied", "gpt2", "smollm2", "xlm-roberta"])
def logits(request):
    noise = np.random.default_rng(0).normal(size=(16, 5003)).astype(np.float32)
    synthetic = {"peaked": 4 * noise, "flat": noise / 2, "tied": np.round(4 * noise) / 2}
    if request.param in synthetic:
        return synthetic[request.param]
    return support.real_logits(request.param)


def their_scores(logits, temperature=1.0, top_k=None, top_p=None, min_p=None, slack=0.0):
    """The processors in `generate`'s order. A positive `slack` moves the cuts outward."""
    processors = transformers.LogitsProcessorList()
    processors.append(transformers.TemperatureLogitsWarper(temperature))
    if top_k is not None:
        processors.append(transformers.TopKLogitsWarper(top_k))
    if top_p is not None:
        processors.append(transformers.TopPLogitsWarper(top_p + slack))
    if min_p is not None:
        processors.append(transformers.MinPLogitsWarper(min_p * float(np.exp(-slack))))
    return processors(None, torch.tensor(logits)).numpy()


def ranked(scores):
    return np.sort(scores[np.isfinite(scores)])[::-1]


@pytest.mark.parametrize("temperature", [0.3, 0.7, 2.0])
def test_temperature(logits, temperature, implementation):
    ours = jax_sample.filter_logits(logits, temperature=temperature, implementation=implementation)
    theirs = their_scores(logits, temperature)
    # They divide before they subtract the maximum, and so round at the size of the quotient.
    rounding = 2 * np.spacing(np.abs(theirs).max())
    np.testing.assert_allclose(ours, theirs - theirs.max(-1, keepdims=True), 1e-6, rounding)


@pytest.mark.parametrize("top_k", [1, 50, 2000])
def test_top_k_differs_only_by_ties_with_the_last_token(logits, top_k, implementation):
    ours = np.isfinite(jax_sample.filter_logits(logits, top_k=top_k, implementation=implementation))
    theirs = np.isfinite(their_scores(logits, top_k=top_k))
    last = np.where(ours, logits, np.inf).min(-1, keepdims=True)
    np.testing.assert_array_equal(ours.sum(-1), top_k)
    np.testing.assert_array_equal(ours | (logits == last), theirs)


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.1},
        {"top_p": 0.9},
        {"top_p": 0.99},
        {"min_p": 0.1},
        {"min_p": 0.001},
        {"temperature": 0.7, "top_p": 0.95},
        {"temperature": 1.5, "min_p": 0.05},
        {"top_k": 50, "top_p": 0.9},
        {"top_k": 40, "min_p": 0.05},
        {"top_p": 0.8, "min_p": 0.02},
        {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.01},
        {"temperature": 1.3, "top_k": 2000, "top_p": 0.7, "min_p": 0.003},
    ],
    ids=lambda settings: ",".join(f"{name}={value}" for name, value in settings.items()),
)
def test_kept_sets(logits, settings, implementation):
    temperature = settings.get("temperature", 1.0)
    our_settings = dict(settings)
    if "top_k" in settings:
        # Their top-k keeps every tie with the last token, whose weight then counts for top-p.
        after_top_k = their_scores(logits, temperature, settings["top_k"])
        our_settings["top_k"] = np.isfinite(after_top_k).sum(-1)
    filtered = jax_sample.filter_logits(logits, **our_settings, implementation=implementation)
    ours = np.where(np.isfinite(filtered), their_scores(logits, temperature), -np.inf)
    narrow, wide = (their_scores(logits, **settings, slack=s) for s in (-TOLERANCE, TOLERANCE))

    # Scores are compared, not indices, so a tied token may stand in for another.
    for row in zip(narrow, ours, wide, strict=True):
        fewest, kept, most = map(ranked, row)
        assert len(fewest) <= len(kept) <= len(most)
        np.testing.assert_array_equal(kept, most[: len(kept)])


@pytest.mark.parametrize("repetition", [0.8, 1.3])
def test_repetition_penalty(logits, repetition):
    rng = np.random.default_rng(1)
    prompt, output = rng.integers(logits.shape[-1], size=(2, len(logits), 300))
    output[:, :100] = output[:, 100:200]  # A repeat is penalized once, like a token in both.
    output[:, -50:] = prompt[:, :50]

    def counts(tokens):
        return np.stack([np.bincount(row, minlength=logits.shape[-1]) for row in tokens])

    ours = jax_sample.apply_penalties(
        logits, counts(output), counts(prompt) > 0, repetition=repetition
    )
    theirs = transformers.RepetitionPenaltyLogitsProcessor(repetition)(
        torch.tensor(np.hstack([prompt, output])), torch.tensor(logits)
    )
    np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-6)


@pytest.mark.parametrize("repetition", [0.8, 1.3])
def test_a_bias_and_then_penalties_in_logits(logits, repetition, implementation):
    """transformers has no presence or frequency penalty; test_edits.py covers those."""
    rng = np.random.default_rng(2)
    prompt, output = rng.integers(logits.shape[-1], size=(2, len(logits), 300))
    output[:, :100] = output[:, 100:200]
    # Biased tokens are also in the history, where the order matters, and some change their sign.
    biased = np.unique([*prompt[:, 0], *output[:, 0], *logits.argmax(-1)])
    values = np.float32(np.abs(logits).mean() * rng.normal(0, 2, len(biased)))
    banned = [int(biased[0]), int(output[0, 1])]

    processors = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor(
                {(int(token),): float(x) for token, x in zip(biased, values, strict=True)}
            ),
            transformers.RepetitionPenaltyLogitsProcessor(repetition),
            transformers.SuppressTokensLogitsProcessor(banned),
        ]
    )
    theirs = processors(torch.tensor(np.hstack([prompt, output])), torch.tensor(logits)).numpy()
    edited = jax_sample.Logits(
        logits,
        bias=(np.append(biased, banned), np.append(values, np.float32([-np.inf] * 2))),
        penalties=jax_sample.Penalties(output, prompt, repetition=repetition),
    )
    np.testing.assert_allclose(edited.array(), theirs, rtol=1e-6)

    # A kernel makes the edits itself, and never calls `array`.
    scores = jax_sample.score(
        edited, output, kind="tempered", top_n=50, implementation=implementation
    )
    expected = torch.tensor(theirs).double().log_softmax(-1).numpy()
    close = functools.partial(np.testing.assert_allclose, rtol=TOLERANCE, atol=5 * TOLERANCE)
    close(scores.logprob, np.take_along_axis(expected, output, -1))
    close(
        np.take_along_axis(expected, np.asarray(scores.top_tokens), -1), -np.sort(-expected)[:, :50]
    )
