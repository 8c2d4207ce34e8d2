"""FlashInfer's routes from logits to tokens, and to log-probabilities."""

import functools
from typing import Any

import numpy as np
import torch
from flashinfer import cake_sampling, sampling

from peers.torch_timing import Step, on_gpu


def routes(temperature: float = 1.0, **filters: Any) -> dict[str, Step]:
    top_k, top_p, min_p = (filters.get(name) for name in ("top_k", "top_p", "min_p"))
    seeded = {"seed": 1, "offset": 0}

    def tempered(logits: Any) -> Any:
        return logits / temperature if temperature != 1 else logits

    def draw(probabilities: Any) -> Any:
        if top_k:
            return cake_sampling.top_k_top_p_sampling_from_probs(
                probabilities, top_k, top_p, philox_seed=1, philox_offset=0
            )
        if top_p:
            return sampling.top_p_sampling_from_probs(probabilities, top_p, **seeded)
        if min_p:
            return sampling.min_p_sampling_from_probs(probabilities, min_p, **seeded)
        return sampling.sampling_from_probs(probabilities, **seeded)

    found: dict[str, Step] = {
        "own softmax": lambda x: draw(sampling.softmax(x.float(), temperature)),
        "torch softmax": lambda x: draw(tempered(x).softmax(-1, dtype=torch.float32)),
    }
    if top_k:
        direct = sampling.top_k_top_p_sampling_from_logits
        found["from logits"] = lambda x: direct(tempered(x), top_k, top_p, **seeded)
    elif not filters:
        found["from logits"] = functools.partial(sampling.sampling_from_logits, **seeded)
    return found


def _needs_blackwell() -> None:
    if torch.cuda.get_device_capability()[0] != 10:
        raise NotImplementedError("FlashInfer has this kernel only for compute capability 10.x")


def batch_invariant(rows: int, temperature: float | None = None, **filters: Any) -> Step:
    """Each row has its own seed, as that mode requires."""
    seeds = on_gpu(np.arange(rows), "int64")
    options = {"seed": seeds, "offset": torch.zeros_like(seeds), "batch_invariant": True}

    def step(logits: torch.Tensor) -> torch.Tensor:
        _needs_blackwell()
        if "min_p" in filters:
            probabilities = sampling.softmax(logits, temperature, batch_invariant=True)
            return sampling.min_p_sampling_from_probs(probabilities, filters["min_p"], **options)
        if not filters:
            return sampling.sampling_from_logits(logits, temperature=temperature, **options)
        top_k, top_p = filters.get("top_k", logits.shape[-1]), filters["top_p"]
        return sampling.top_k_top_p_sampling_from_logits(
            logits, top_k, top_p, temperature=temperature, **options
        )

    return step


def log_prob(tokens: torch.Tensor) -> Step:
    def step(logits: torch.Tensor) -> torch.Tensor:
        _needs_blackwell()
        return sampling.log_probs(logits, tokens)

    return step
