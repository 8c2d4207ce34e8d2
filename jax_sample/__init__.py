"""The token sampler for JAX: exact, sort-free, and the same token as `jax.random.categorical`."""

from . import _jaxlib_version  # noqa: F401  Must come first: it refuses a jaxlib that is too old.
from ._arguments.logits import Penalties
from ._bitmask import pack_bitmask
from ._logits import Logits
from ._logprobs import sample_with_logprobs
from ._penalties import apply_penalties
from ._random_sample import random_sample, workspace_size
from ._sample import filter_logits, sample
from ._score import log_prob, score
from ._speculation import verify_draft
from ._top_tokens import top_tokens

__all__ = [
    "Logits",
    "Penalties",
    "apply_penalties",
    "filter_logits",
    "log_prob",
    "pack_bitmask",
    "random_sample",
    "sample",
    "sample_with_logprobs",
    "score",
    "top_tokens",
    "verify_draft",
    "workspace_size",
]
