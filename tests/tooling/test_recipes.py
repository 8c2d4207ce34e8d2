"""The recipes in the docs, against plain statements of what their sources do.

Those whose source is transformers are also run beside it, in test_transformers_processors.py.
"""

import itertools

import jax
import numpy as np
import pytest
import scipy.stats
import support
from scipy.special import entr, log_softmax, softmax
from support import oracle, pages

import jax_sample

KEY = support.key(0)


def recipe(heading, name):
    return pages.run("recipes.md", heading)[name]


def test_a_wide_beam_search_finds_the_best_texts_without_a_repeated_bigram():
    # Token 0 ends a text. Only the first three have any weight, so 16 beams hold every text.
    table = np.pad(support.normal(3, 3, scale=1), (0, 37), constant_values=-99)
    table[1, 1] = 3
    ranked = []
    for tokens in (t for length in (1, 2, 3) for t in itertools.product(range(3), repeat=length)):
        bigrams = list(itertools.pairwise((1, *tokens)))
        is_whole = 0 not in tokens[:-1] and (tokens[-1] == 0 or len(tokens) == 3)
        if is_whole and len(set(bigrams)) == len(bigrams):
            total = sum(log_softmax(table[a])[b] for a, b in bigrams)
            ranked.append((total / len(tokens) ** 0.7, list(tokens)))
    scores, texts = zip(*sorted(ranked, reverse=True), strict=True)

    def model(prompt, outputs):
        return table[[[*prompt, *row[row >= 0]][-1] for row in np.array(outputs)]]

    found = recipe("Beam search", "beam_search")(model, [1], 0, 3, 16, 2, 0.7)[: len(texts)]
    assert tuple(text for _, text in found) == texts
    support.assert_close([score for score, _ in found], scores)


def test_guidance_raises_the_ratio_of_two_distributions_to_a_power():
    with_prompt, without = support.normal(2, 4, 50, scale=1, dtype=jax.numpy.bfloat16)
    p, q = (softmax(np.float64(x), -1) for x in (with_prompt, without))
    guided = recipe("Classifier-free guidance", "guided")(with_prompt, without, 3)
    support.assert_close(guided, np.log(q * (p / q) ** 3))


def test_a_diffusion_step_fills_in_the_surest_masked_positions():
    logits, mask = support.normal(3, 6, 50), 99
    text = np.where(np.arange(6) < np.array([[6], [4], [1]]), mask, 7)
    unmask = jax.jit(recipe("A masked-diffusion step", "unmask"))
    filled, confidence, entropy = unmask(KEY, logits, text, mask, 2, 1.5)

    # LLaDA draws at the temperature, and takes its confidence from the model's own softmax.
    p = softmax(np.float64(logits), -1)
    running = softmax(np.float64(logits) / 1.5, -1).cumsum(-1)
    tokens = (running <= support.cdf_uniform(KEY, (3, 6))[..., None]).sum(-1)
    sureness = np.take_along_axis(p, tokens[..., None], -1)[..., 0]
    support.assert_close(confidence, sureness)
    support.assert_close(entropy, entr(p).sum(-1))
    for row, own, drawn in zip(text, sureness, tokens, strict=True):
        surest = [at for at in np.argsort(-own) if row[at] == mask][:2]
        row[surest] = drawn[surest]
    np.testing.assert_array_equal(filled, text)


def test_whispers_log_probability_is_after_suppression_and_before_the_temperature():
    logits = support.normal(8, 50)
    suppressed = logits.argmax(-1).tolist()
    drawn = recipe("Whisper's log-probability", "whisper_step")(KEY, logits, suppressed, 0.5)
    logits[:, suppressed] = -np.inf
    np.testing.assert_array_equal(drawn.token, support.categorical(KEY, logits / 0.5))
    support.assert_close(drawn.logprob, log_softmax(logits, -1)[range(8), np.array(drawn.token)])


@pytest.mark.parametrize("source", ["noise", "gpt2"])
def test_top_n_sigma_keeps_llama_cpps_tokens_at_any_temperature(source):
    logits = support.normal(16, 5003) if source == "noise" else support.real_logits(source)
    logits[::2, ::3] = -np.inf  # llama.cpp leaves these out of the deviation.
    cuts = [row.max() - 1.5 * np.float64(row[row > -np.inf]).std() for row in logits]
    settings = recipe("Top-n-sigma", "top_n_sigma")(logits, 1.5)
    for temperature in (0.5, 10):
        kept = np.isfinite(jax_sample.filter_logits(logits, temperature=temperature, **settings))
        np.testing.assert_array_equal(kept, logits >= np.array(cuts)[:, None])


def test_the_watermark_is_found_only_with_its_secret_and_by_vllms_statistic():
    marked_key, p_value = (recipe("A Gumbel watermark", x) for x in ("marked_key", "p_value"))
    table = jax.numpy.array(support.normal(200, 200, scale=1))
    secret, other = (jax.random.key(seed, impl="threefry2x32") for seed in (5, 6))

    def step(context, _):
        key = marked_key(secret, context)
        uniforms = jax.random.uniform(jax.random.clone(key), (200,), np.float32)
        token = jax_sample.sample(key, table[context[-1]], top_p=0.9)
        return jax.numpy.append(context[1:], token), (token, uniforms)

    text, uniforms = map(np.array, jax.lax.scan(step, np.int32([1, 2, 3, 4]), length=12)[1])
    # vLLM sums -log(1 - u) over the tokens, and without a mark that has a gamma distribution.
    total = -np.log1p(-np.float64(uniforms[range(4, 12), text[4:]])).sum()
    assert p_value(secret, text, 200) == pytest.approx(scipy.stats.gamma.sf(total, 8), rel=1e-2)
    assert p_value(secret, text, 200) < 1e-6

    # Even a text that repeats itself must not look marked.
    others = jax.random.split(other, 500)
    chances = jax.vmap(lambda key: p_value(key, np.tile(text, 5), 200))(others)
    assert scipy.stats.kstest(np.array(chances), "uniform").pvalue > 1e-3


def test_min_tokens_and_a_thinking_budget_give_vllms_tokens():
    draw = jax.jit(pages.run("serving.md", "Stopping late, and on time")["draw"])
    # Tokens 0 and 1 stop the text. The request's bias bans token 5, and favours token 1.
    grammars = [[0, 1, 2], [0, 1], [0], [0, 1, 5], [2, 3], [5], [2, 5], []]
    markers = np.repeat(np.int32([-1, -1, -1, -1, 4, 4, 5, -1]), 16)
    allowed = np.repeat([np.isin(range(6), tokens) for tokens in grammars], 16, axis=0)
    logits, rows = support.normal(len(markers), 6, scale=1), len(markers)
    bias = np.tile([5, 1], (rows, 1)), np.tile(np.float32([-np.inf, 0.5]), (rows, 1))
    tokens = draw(KEY, logits, bias, np.tile([0, 1, -1], (rows, 1)), markers, oracle.pack(allowed))

    # vLLM puts the stop tokens' logits back if it has left no other, and sets a marker's to 1e9.
    masked = np.where(allowed, logits + np.float32([0, 0.5, 0, 0, 0, -np.inf]), -np.inf)
    masked[masked[:, 2:].max(-1) > -np.inf, :2] = -np.inf
    masked[markers >= 0, markers[markers >= 0]] = 1e9
    wanted = np.where(masked.max(-1) > -np.inf, support.categorical(KEY, masked), -1)
    np.testing.assert_array_equal(tokens, wanted)
    assert set(wanted[16:32]) == {0, 1}
