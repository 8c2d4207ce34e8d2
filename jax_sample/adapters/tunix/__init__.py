"""Replacements for tunix's sampling and scoring, with its signatures. Call `install()`."""

import contextlib
import importlib
from typing import Any

from .._common import replace_functions
from ._draws import gemma_sample_top_p, sample_top_p
from ._scores import compute_entropy_from_logits, selective_log_softmax

__all__ = ["compute_entropy_from_logits", "install", "sample_top_p", "selective_log_softmax"]

_SAMPLERS = {
    "tunix.generate.sampler": sample_top_p,
    "tunix.dist_rl.rollout.vanilla_sampler": sample_top_p,
    "tunix.models.gemma.sampler": gemma_sample_top_p,
}


def install() -> None:
    """Replaces the draw in tunix's three samplers, and the scoring of its RL and DPO trainers.

    The trainers then score from hidden states, wherever that takes less memory than stored logits.
    Call it in each process that samples or trains.
    """
    from tunix.rl import common

    from . import _hidden_states

    places: dict[Any, dict[str, Any]] = {
        common: {
            "selective_log_softmax": selective_log_softmax,
            "compute_entropy_from_logits": compute_entropy_from_logits,
            "compute_per_token_logps": _hidden_states.compute_per_token_logps,
            "compute_chunked_logps": _hidden_states.compute_chunked_logps,
            "get_per_token_logps": _hidden_states.get_per_token_logps,
        }
    }
    for name, function in _SAMPLERS.items():
        # A sampler that cannot be imported here cannot be used either.
        with contextlib.suppress(ModuleNotFoundError):
            places[importlib.import_module(name)] = {"sample_top_p": function}
    replace_functions(places)
