"""The contract for one row, by sorting, in float64 NumPy. It shares nothing with the package."""

import numpy as np

TOLERANCE = 1e-5
FLOAT32 = np.finfo(np.float32)


def unpack(bitmask, vocab):
    bits = np.unpackbits(np.ascontiguousarray(bitmask, "<i4").view(np.uint8), bitorder="little")
    return np.pad(bits, (0, vocab))[:vocab].astype(bool)


def pack(allowed):
    padded = np.pad(allowed, [(0, 0)] * (allowed.ndim - 1) + [(0, -allowed.shape[-1] % 32)])
    return np.packbits(padded, axis=-1, bitorder="little").view("<i4")


def log_softmax(z):
    return z - np.log(np.exp(z).sum())


class Row:
    def __init__(
        self, logits, temperature=1, top_k=0, top_p=1, min_p=0, bitmask=None,
        temperature_last=False, wide=False,
    ):  # fmt: skip
        with np.errstate(over="ignore"):
            self.logits = (
                np.asarray(logits).astype(np.float64 if wide else np.float32).astype(np.float64)
            )
        if bitmask is not None:
            self.logits[~unpack(bitmask, len(self.logits))] = -np.inf
        temperature, self.top_p, self.min_p = (
            float(np.float32(x)) for x in (temperature, top_p, min_p)
        )
        in_range = temperature >= 0 and self.top_p >= 0 and 0 <= self.min_p <= 1
        self.valid = bool(in_range and self.logits.max() > -np.inf)
        if not self.valid:
            return
        self.order = np.argsort(-self.logits, kind="stable")
        self.top_k = (
            1 if temperature < FLOAT32.tiny else int(top_k) if top_k > 0 else len(self.logits)
        )
        self.temperature = temperature if temperature >= FLOAT32.tiny else 1
        self.ranked_z = self.z(1 if temperature_last else self.temperature)[self.order]

    def z(self, temperature):
        top = self.logits.max()
        with np.errstate(all="ignore"):
            z = np.maximum((self.logits - top) / temperature, FLOAT32.min)
        z[(self.logits == -np.inf) | (top == np.inf)] = -np.inf
        z[self.logits == top] = 0
        return z

    def num_kept(self, slack=0):
        z = self.ranked_z[: self.top_k]
        kept, weights = z > -np.inf, np.exp(z)
        if self.top_p < 1:
            exact = np.isin(weights, (0, 1)).all() and (z[weights == 1] == 0).all()
            exact &= float(np.float32(self.top_p * weights.sum())) == self.top_p * weights.sum()
            kept &= (
                np.cumsum(weights) - weights
                < (self.top_p + (0 if exact else slack)) * weights.sum()
            )
        if self.min_p > 0:
            kept &= (z >= np.log(self.min_p) - slack) | (z == 0)
        return max(kept.sum(), 1)

    def allows_keeping(self, count):
        return self.num_kept(-TOLERANCE) <= count <= self.num_kept(TOLERANCE)

    def filtered(self, count=None):
        z = self.z(self.temperature)
        z[self.order[count or self.num_kept() :]] = -np.inf
        return z

    def logprobs(self, kind, count=None):
        if kind == "filtered":
            return log_softmax(self.filtered(count))
        return log_softmax(self.z(1 if kind == "raw" else self.temperature))

    def random_sample_choices(self, random_val):
        """The tokens that InfiniCore's rule gives, within the tolerance."""
        if random_val == 0 or self.top_p == 0:
            return self.order[:1]
        running = np.cumsum(np.exp(self.ranked_z[self.ranked_z > -np.inf]))
        kept = running[: self.top_k]
        bar = float(random_val) * min(self.top_p * running[-1], kept[-1])
        first, last = np.searchsorted(kept, bar + np.array([-1, 1]) * TOLERANCE * kept[-1])
        return self.order[first : min(last + 1, len(kept))]


def rows(logits, wide=False, **filters):
    """A Row for each row of `[B, V]` logits. Settings are scalars or `[B]`."""

    def of_row(name, value, at):
        return value[at] if np.ndim(value) > (name == "bitmask") else value

    return [
        Row(row, wide=wide, **{name: of_row(name, value, at) for name, value in filters.items()})
        for at, row in enumerate(logits)
    ]
