"""The cluster kernel reads float16's bits as bfloat16's, in which they mean other things."""

import numpy as np
import pytest
import support
from support import assert_same, key, normal

from jax_sample import Logits, sample, sample_with_logprobs

VOCAB = 4099
# In bfloat16 these NaNs are two numbers, both infinities, and NaNs.
NANS = np.uint16([0x7C01, 0xFE00, 0x7F80, 0xFF80, 0x7FFF, 0xFFFF]).view(np.float16)


@pytest.mark.parametrize("filters", [{"top_k": 5}, {"top_p": 0.9}, {}], ids=str)
def test_every_nan_spoils_its_row_unless_it_is_forbidden(route, filters):
    """A row's first and last tokens are read singly, and the others in packets."""
    places = np.tile([0, 2000, VOCAB - 1], len(NANS))
    clean = normal(len(places), VOCAB, dtype=np.float16)
    logits, allowed = clean.copy(), np.arange(VOCAB) != places[:, None]
    logits[~allowed] = NANS.repeat(3)
    options = {**filters, "implementation": route}
    assert_same(sample(key(0), logits, **options), np.full(len(places), -1))
    options["bitmask"] = support.oracle.pack(allowed)
    assert_same(sample(key(0), logits, **options), sample(key(0), clean, **options))


@pytest.mark.parametrize("soft_cap", [None, 30.0])
def test_every_value_gives_what_it_does_in_float32(native, soft_cap):
    """Subnormals, both zeros and both infinities are among them."""
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = np.sort(values[~np.isnan(values)])
    rng = np.random.default_rng(0)
    logits = np.stack([rng.choice(run, VOCAB) for run in np.array_split(values, 61)])
    filters = support.mixed_filters(rng, len(logits), VOCAB)

    def report(logits):
        given = Logits(logits, soft_cap=soft_cap)
        return sample_with_logprobs(
            key(0), given, kind="filtered", top_n=3, **filters, implementation=native
        )

    assert_same(report(logits), report(np.float32(logits)))
