"""The suites. Each is a function that takes a `Source` and yields JAX's jobs."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple


class Suite(NamedTuple):
    module: str
    about: str
    torch_peers: tuple[str, ...] = ()  # peers/torch_suites.py has their jobs.


SUITES = {
    "losses": Suite(
        "losses", "A trainer's loss and gradients, from a tied table. The floor is one matmul.",
        ("liger",),
    ),
    "drafts": Suite(
        "speculation", "`verify_draft` of 4 tokens a sequence. A row is one drafted token.",
        ("vllm",),
    ),
    "trees": Suite("speculation", "`verify_tree` under `top_k_p`. A row is a tree of 64 nodes."),
    "steps": Suite("serving", "A server's mixed batch, and draws from a `Logits`.", ("vllm",)),
    "host": Suite("draws", "The wall time of a whole program of 32 calls, each on one row."),
    "grid": Suite("draws", "`sample` on real logits.", ("flashinfer", "vllm")),
    "scoring": Suite(
        "rollouts", "Stored logits. `score` gives the log-probability and the entropy.",
        ("flashinfer", "vllm"),
    ),
    "rollouts": Suite("rollouts", "A token with its filtered log-probability.", ("vllm",)),
    "cliffs": Suite("draws", "Large k and p, and rows that defeat pruning."),
    "many_draws": Suite("draws", "`shape=` on one row."),
    "sweep": Suite("sweep", "Each function beside plain JAX, on random logits of any shape."),
}  # fmt: skip


def load(name: str) -> Callable[..., Any]:
    """Only the process that times a suite imports it, and with it jax_sample."""
    return getattr(importlib.import_module(f"suites.{SUITES[name].module}"), name)
