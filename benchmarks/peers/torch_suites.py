"""The jobs of the PyTorch peers, on the inputs that the suites of the same names give JAX."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from harness import workloads
from harness.results import Record
from harness.selection import Selection
from harness.workloads import Models
from peers.torch_timing import Step, as_a_graph, on_gpu, with_scratch

Cells = Iterator[tuple[Record, list[torch.Tensor]]]


class Job(NamedTuple):
    labels: Record
    step: Step
    inputs: list[Any]
    timer: Callable[[Step, list[Any]], Record] = as_a_graph


def _kernels(peer: str) -> tuple[Any, str]:
    """Each version of vLLM is a route, since neither is the faster in every cell."""
    by = f"{peer}/{importlib.import_module(peer).__version__}" if peer == "vllm" else peer
    return importlib.import_module(f"peers.{peer}_kernels"), by


def _cells(
    selection: Selection,
    models: Models,
    dtypes: Sequence[str] = ("bfloat16",),
    rows: Sequence[int] = workloads.STEP_ROWS,
    batches: int | None = workloads.STEP_BATCHES,
) -> Cells:
    for (model, real), dtype, count in itertools.product(models.items(), dtypes, rows):
        if selection.allows(labels := {"model": model, "dtype": dtype, "rows": count}):
            rotation = on_gpu(workloads.rotation(len(real), count)[:batches], "int64")
            on_device = on_gpu(real, dtype)
            yield labels, [on_device[chosen] for chosen in rotation]


def grid(peer: str, models: Models, selection: Selection) -> Iterator[Job]:
    kernels, by = _kernels(peer)
    shapes = workloads.GRID_DTYPES, workloads.GRID_ROWS
    for labels, inputs in _cells(selection, models, *shapes, batches=None):
        for mode, settings in workloads.MODES.items():
            if peer == "vllm":
                routes = {by: kernels.sample(labels["rows"], **settings)}
            else:
                routes = {f"{by}/{name}": x for name, x in kernels.routes(**settings).items()}
                routes[f"{by}+invariant"] = kernels.batch_invariant(labels["rows"], **settings)
            for name, step in routes.items():
                yield Job(labels | {"mode": mode, "by": name}, step, inputs)


def rollouts(peer: str, models: Models, selection: Selection) -> Iterator[Job]:
    kernels, by = _kernels(peer)
    for labels, inputs in _cells(selection, workloads.rollout_logits(models)):
        for mode, settings in workloads.ROLLOUTS.items():
            step = kernels.rollout(labels["rows"], **settings)
            yield Job(labels | {"mode": mode, "by": by}, step, inputs)


def scoring(peer: str, models: Models, selection: Selection) -> Iterator[Job]:
    (kernels, by), rows = _kernels(peer), workloads.SCORED_ROWS
    for labels, inputs in _cells(selection, workloads.qwen_sized(models), rows=[rows], batches=1):
        step = kernels.log_prob(on_gpu(workloads.text_tokens(rows, workloads.QWEN_VOCAB), "int64"))
        yield Job(labels | {"mode": "log_prob", "by": by}, step, inputs)


def steps(peer: str, models: Models, selection: Selection) -> Iterator[Job]:
    kernels, by = _kernels(peer)
    for labels, inputs in _cells(selection, workloads.qwen_sized(models)):
        rows = labels["rows"]
        serve = kernels.sample(rows, **workloads.mixed_settings(rows))
        yield Job(labels | {"mode": "serve", "by": by}, serve, inputs)
        yield Job(labels | {"mode": "serve_all", "by": by}, kernels.serve_all(rows), inputs)


def drafts(peer: str, models: Models, selection: Selection) -> Iterator[Job]:
    kernels, by = _kernels(peer)
    ((model, real),) = workloads.qwen_sized(models).items()
    sequences = list(map(on_gpu, workloads.drafts(real), ("bfloat16", "int32", "bfloat16")))
    for rows in workloads.STEP_ROWS:
        chosen = on_gpu(np.arange(rows // workloads.DRAFTED) % len(real), "int64")
        target, tokens, draft = (array[chosen] for array in sequences)
        for mode, settings in workloads.DRAFTS.items():
            labels = {"model": model, "dtype": "bfloat16", "rows": rows, "mode": mode, "by": by}
            step = kernels.verify_draft(tokens, draft, **settings)
            yield Job(labels, step, [target.flatten(0, 1)])


def losses(peer: str, models: Models, selection: Selection) -> Iterator[Job]:
    from peers import liger_loss

    rows, width, vocab = workloads.LOSS_SHAPE
    labels = {"model": f"width {width}", "dtype": "bfloat16", "rows": rows, "vocab": vocab}
    tokens = on_gpu(workloads.text_tokens(rows, vocab), "int64")
    padded = tokens.where(on_gpu(workloads.half_padded(rows), "bool"), liger_loss.IGNORED)
    normal = functools.partial(torch.randn, device=tokens.device, dtype=torch.bfloat16)
    hidden = normal(rows, width).requires_grad_()
    table = (3 / width**0.5 * normal(vocab, width)).requires_grad_()
    cases = {
        "cross_entropy": (hidden, table, tokens),
        "half_padding": (hidden, table, padded),
        "frozen_head": (hidden, table.detach(), tokens),
    }
    for mode, given in cases.items():
        yield Job(labels | {"mode": mode, "by": peer}, liger_loss.gradients, [given], with_scratch)
