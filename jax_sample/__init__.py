"""The token sampler for JAX: exact, sort-free, and the same token as `jax.random.categorical`."""

import jax as _jax

# The imports below would fail on an older jax in some obscure way.
if _jax.__version_info__ < (0, 10, 2):
    raise ImportError(
        f"jax_sample needs jax 0.10.2 or later, and found {_jax.__version__}. "
        'Upgrade with: pip install -U "jax>=0.10.2"'
    )

from ._api.arguments.fields import Penalties
from ._api.divergences import js_divergence, kl_divergence
from ._api.drafts import verify_draft, verify_draft_with_logprobs
from ._api.export import export_checks
from ._api.logits import Logits
from ._api.logprobs import sample_with_logprobs
from ._api.losses import sum_loss
from ._api.pack_bitmask import pack_bitmask
from ._api.penalties import apply_penalties
from ._api.random_sample import random_sample, workspace_size
from ._api.sample import filter_logits, sample
from ._api.score import log_prob, score
from ._api.top_tokens import top_tokens
from ._api.trees import verify_tree

__all__ = [
    "Logits",
    "Penalties",
    "apply_penalties",
    "export_checks",
    "filter_logits",
    "js_divergence",
    "kl_divergence",
    "log_prob",
    "pack_bitmask",
    "random_sample",
    "sample",
    "sample_with_logprobs",
    "score",
    "sum_loss",
    "top_tokens",
    "verify_draft",
    "verify_draft_with_logprobs",
    "verify_tree",
    "workspace_size",
]
