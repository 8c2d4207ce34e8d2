"""The readable specification: the rule of docs/reference.md for one row, by sorting, in float64.

It shares nothing with the package. Read `Row` from the top; the numbers are the rule's steps.
"""

import numpy as np

TOLERANCE = 1e-5
FLOAT32 = np.finfo(np.float32)


class Row:
    def __init__(
        self,
        logits,
        temperature=1,
        top_k=0,
        top_p=1,
        min_p=0,
        bitmask=None,
        temperature_last=False,
        wide=False,
    ):
        """Logits and settings count as their float32 conversions, unless the logits are `wide`."""
        with np.errstate(over="ignore"):
            self.logits = np.asarray(logits).astype(np.float64 if wide else np.float32)
        self.logits = self.logits.astype(np.float64)
        temperature, self.top_p, self.min_p = np.float32([temperature, top_p, min_p]).tolist()

        # 1. Tokens that the bitmask forbids become -inf.
        if bitmask is not None:
            self.logits[~unpack(bitmask, len(self.logits))] = -np.inf

        # A NaN fails each of these comparisons.
        in_range = temperature >= 0 and self.top_p >= 0 and 0 <= self.min_p <= 1
        self.valid = bool(in_range and self.logits.max() > -np.inf)

        # 2. Tokens rank by logit, and then by lower index.
        self.order = np.argsort(-self.logits, kind="stable")

        # Temperature 0 keeps the first token alone, and weighs at temperature 1.
        if temperature < FLOAT32.tiny:
            temperature, top_k = 1, 1
        self.top_k = int(top_k) if top_k > 0 else len(self.logits)
        self.temperature = temperature
        self.filter_temperature = 1 if temperature_last else temperature

    def z(self, temperature):
        """3. The logarithm of each token's weight. The first token's weight is 1."""
        row_max = self.logits.max()
        with np.errstate(all="ignore"):
            z = np.maximum((self.logits - row_max) / temperature, FLOAT32.min)
        z[(self.logits == -np.inf) | (row_max == np.inf)] = -np.inf
        z[self.logits == row_max] = 0
        return z

    def num_kept(self, slack=0):
        """The length of the kept prefix of `order`, with the thresholds loosened by `slack`."""
        # 4. top-k keeps the first k tokens.
        z = self.z(self.filter_temperature)[self.order[: self.top_k]]
        kept, weights = z > -np.inf, np.exp(z)

        # 5. top-p keeps a token if the weight before it is under p times the weight of all these.
        if self.top_p < 1:
            share = self.top_p + (0 if is_exact_in_float32(z, self.top_p) else slack)
            kept &= np.cumsum(weights) - weights < share * weights.sum()

        # 6. min-p keeps a token whose weight is at least min_p.
        if self.min_p > 0:
            kept &= (z >= np.log(self.min_p) - slack) | (z == 0)

        # 7. The first token is always kept.
        return max(kept.sum(), 1)

    def allows_keeping(self, count):
        return self.num_kept(-TOLERANCE) <= count <= self.num_kept(TOLERANCE)

    def filtered(self, count=None):
        """`filter_logits`. 8. The token is the argmax of this plus Gumbel noise."""
        z = self.z(self.temperature)
        z[self.order[count or self.num_kept() :]] = -np.inf
        return z

    def logprobs(self, kind, count=None):
        if kind == "filtered":
            return log_softmax(self.filtered(count))
        return log_softmax(self.z(1 if kind == "raw" else self.temperature))

    def entropy(self, kind, count=None):
        logprobs = self.logprobs(kind, count)
        finite = logprobs[logprobs > -np.inf]
        return -(np.exp(finite) * finite).sum()

    def ranks(self):
        return np.argsort(self.order) + 1

    def cdf_allows(self, token, u, count=None):
        """Whether the token is kept, and its stretch of the total is within the tolerance of u."""
        logprobs = self.logprobs("filtered", count)
        before, own = np.exp(logprobs[:token]).sum(), np.exp(logprobs[token])
        return logprobs[token] > -np.inf and -TOLERANCE <= u - before <= own + TOLERANCE

    def random_sample_choices(self, random_val):
        """The tokens that InfiniCore's rule gives, within the tolerance."""
        if random_val == 0 or self.top_p == 0:
            return self.order[:1]
        z = self.z(self.temperature)[self.order]
        running = np.cumsum(np.exp(z[z > -np.inf]))
        kept = running[: self.top_k]
        threshold = float(random_val) * min(self.top_p * running[-1], kept[-1])
        first, last = np.searchsorted(kept, threshold + np.array([-1, 1]) * TOLERANCE * kept[-1])
        return self.order[first : min(last + 1, len(kept))]


def rows(logits, wide=False, **filters):
    """A Row for each row of `[B, V]` logits. Settings are scalars or `[B]`."""

    def of_row(name, value, at):
        return value[at] if np.ndim(value) > (name == "bitmask") else value

    return [
        Row(row, wide=wide, **{name: of_row(name, value, at) for name, value in filters.items()})
        for at, row in enumerate(logits)
    ]


def final_logits(
    values,
    head=None,
    dtype=np.float32,
    soft_cap=None,
    vocab_size=None,
    allowed=None,
    bias=None,
    penalties=None,
):
    """`Logits(...).array()` for `[B, V]`, with a list and penalties for each row."""
    logits = np.asarray(values).astype(np.float64)
    if head is not None:
        logits = (logits @ head.astype(np.float64)).astype(dtype).astype(np.float64)
    if soft_cap is not None:
        logits = np.where(logits == -np.inf, -np.inf, soft_cap * np.tanh(logits / soft_cap))
    if vocab_size is not None:
        logits[:, vocab_size:] = -np.inf
    for row, tokens in zip(logits, () if allowed is None else allowed, strict=False):
        is_listed = np.isin(np.arange(len(row)), tokens)
        if is_listed.any():
            row[~is_listed] = -np.inf
    for at, row in enumerate(logits):
        if bias is not None:
            add_bias(row, bias[0][at], bias[1][at])
        if penalties is not None:
            penalise(row, **{name: field[at] for name, field in vars(penalties).items()})
    return logits


def add_bias(row, tokens, values):
    for token in set(tokens) & set(range(len(row))):
        own = np.float64(values[tokens == token])
        if np.isnan(own).any():
            row[:] = np.nan
            return
        elif -np.inf in own or row[token] == -np.inf:
            row[token] = -np.inf
        else:
            row[token] += own.sum()


def penalise(row, output_tokens, prompt_tokens, repetition, presence, frequency):
    if not (repetition > 0 and np.isfinite([repetition, presence, frequency]).all()):
        row[:] = np.nan
        return
    for token in {*output_tokens, *prompt_tokens} & set(range(len(row))):
        count = (output_tokens == token).sum()
        row[token] = row[token] / repetition if row[token] > 0 else row[token] * repetition
        row[token] -= frequency * count + presence * (count > 0)


def is_exact_in_float32(z, top_p):
    """Whether all weights are 0 or 1 and top-p's threshold is not rounded, so no slack is due."""
    weights = np.exp(z)
    threshold = top_p * weights.sum()
    return ((z == 0) | (weights == 0)).all() and float(np.float32(threshold)) == threshold


def log_softmax(z):
    return z - np.log(np.exp(z).sum())


def unpack(bitmask, vocab):
    bits = np.unpackbits(np.ascontiguousarray(bitmask, "<i4").view(np.uint8), bitorder="little")
    return np.pad(bits, (0, vocab))[:vocab].astype(bool)


def pack(allowed):
    padded = np.pad(allowed, [(0, 0)] * (allowed.ndim - 1) + [(0, -allowed.shape[-1] % 32)])
    return np.packbits(padded, axis=-1, bitorder="little").view("<i4")
