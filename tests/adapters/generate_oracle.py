"""What transformers' `generate` does to one row of logits, by loops and sorts, in float64."""

import numpy as np
from scipy.special import entr, softmax


def scores(config, logits, prompt, output):
    """`config` is clean, has `do_sample` and names its `top_k`. The lists have no padding."""
    row, text, field = np.array(logits, np.float64), [*prompt, *output], config.get
    eos = field("eos_token_id", [])

    def would_complete(sequence):
        return len(sequence) == 1 or text[1 - len(sequence) :] == list(sequence[:-1])

    for sequence, amount in {tuple(s): x for s, x in field("sequence_bias", [])}.items():
        row[sequence[-1]] += amount * would_complete(sequence)
    for token in set(text):
        row[token] *= field("repetition_penalty", 1) ** (1 if row[token] < 0 else -1)

    words = [word for word in field("bad_words_ids", []) if word not in [[x] for x in eos]]
    if n := field("no_repeat_ngram_size"):
        words += [text[start : start + n] for start in range(len(text) - n + 1)]
    banned = [word[-1] for word in words if would_complete(word)] + field("suppress_tokens", [])
    least = field("min_new_tokens", field("min_length", 0) - len(prompt))
    banned += eos if len(output) < least else []
    banned += [] if len(output) else field("begin_suppress_tokens", [])
    row[banned] = -np.inf

    row /= field("temperature", 1)
    order = np.argsort(-row, kind="stable")
    if "top_h" in config:
        terms = entr(softmax(row[order[:100]]))
        row[order[max(1, (terms.cumsum() <= config["top_h"] * terms.sum()).sum()) :]] = -np.inf
    row[order[config["top_k"] or len(row) :]] = -np.inf
    if "top_p" in config:
        _keep_share(row, order, config["top_p"])
    _drop_rarer(row, field("min_p", 0) * softmax(row).max())
    if "typical_p" in config:
        with np.errstate(divide="ignore"):
            distance = np.abs(-np.log(softmax(row)) - entr(softmax(row)).sum())
        _keep_share(row, np.argsort(distance), config["typical_p"])
    _drop_rarer(row, field("epsilon_cutoff", 0))
    eta = field("eta_cutoff", 0)
    _drop_rarer(row, min(eta, np.sqrt(eta) * np.exp(-entr(softmax(row)).sum())))
    return row


def _keep_share(row, order, share):
    row[order[(softmax(row)[order].cumsum() < share).sum() + 1 :]] = -np.inf


def _drop_rarer(row, probability):
    row[(softmax(row) < probability) & (row < row.max())] = -np.inf
