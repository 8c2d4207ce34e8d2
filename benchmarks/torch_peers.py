"""Times one suite on FlashInfer, vLLM or PyTorch, and prints a JSON line for each job.

peers.py starts it, so that PyTorch and JAX never share a process. It first runs every job once,
which compiles its kernels. Then it waits for a line of input, which says that the device is idle.
"""

import functools
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch_timing
import workloads
from peers import READY
from results import recording_failure
from selection import Selection
from torch_timing import on_gpu
from workloads import Models

Step = Callable[[Any], Any]


class Job(NamedTuple):
    labels: dict[str, Any]
    step: Step
    inputs: list[Any]
    timer: Callable[[Step, list[Any]], dict[str, float]] = torch_timing.as_a_graph


def flashinfer_routes(temperature: float = 1.0, **filters: Any) -> dict[str, Step]:
    from flashinfer import cake_sampling, sampling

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

    routes: dict[str, Step] = {
        "own softmax": lambda x: draw(sampling.softmax(x.float(), temperature)),
        "torch softmax": lambda x: draw(tempered(x).softmax(-1, dtype=torch.float32)),
    }
    if top_k:
        direct = sampling.top_k_top_p_sampling_from_logits
        routes["from logits"] = lambda x: direct(tempered(x), top_k, top_p, **seeded)
    elif not filters:
        routes["from logits"] = functools.partial(sampling.sampling_from_logits, **seeded)
    return routes


def cells(
    selection: Selection, models: Models, dtypes: Any, rows: Any, batches: int | None = None
) -> Iterator[tuple[dict[str, Any], list[torch.Tensor]]]:
    for (model, real), dtype, count in itertools.product(models.items(), dtypes, rows):
        if selection.allows(labels := {"model": model, "dtype": dtype, "rows": count}):
            rotation = on_gpu(workloads.rotation(len(real), count)[:batches], "int64")
            on_device = on_gpu(real, dtype)
            yield labels, [on_device[chosen] for chosen in rotation]


def step_cells(selection: Selection, models: Models) -> Any:
    return cells(selection, models, ["bfloat16"], workloads.STEP_ROWS, workloads.STEP_BATCHES)


def grid(peer: str, models: Models, selection: Selection) -> Iterator[Job]:
    if peer == "vllm":
        import vllm_peer

    for labels, inputs in cells(selection, models, workloads.GPU_DTYPES, workloads.GPU_ROWS):
        for mode, settings in workloads.MODES.items():
            if peer == "vllm":
                routes = {"triton": vllm_peer.sample(labels["rows"], **settings)}
            else:
                routes = flashinfer_routes(**settings)
            for name, step in routes.items():
                yield Job(labels | {"mode": mode, "by": f"{peer}/{name}"}, step, inputs)


def rollouts(peer: str, models: Models, selection: Selection) -> Iterator[Job]:
    import vllm_peer

    for labels, inputs in step_cells(selection, workloads.rollout_logits(models)):
        for mode, settings in workloads.ROLLOUTS.items():
            step = vllm_peer.rollout(labels["rows"], **settings)
            yield Job(labels | {"mode": mode, "by": peer}, step, inputs)


def steps(peer: str, models: Models, selection: Selection) -> Iterator[Job]:
    import vllm_peer

    for labels, inputs in step_cells(selection, workloads.qwen_sized(models)):
        rows = labels["rows"]
        serve = vllm_peer.sample(rows, **workloads.mixed_settings(rows))
        yield Job(labels | {"mode": "serve", "by": peer}, serve, inputs)
        yield Job(labels | {"mode": "serve_all", "by": peer}, vllm_peer.serve_all(rows), inputs)


def drafts(peer: str, models: Models, selection: Selection) -> Iterator[Job]:
    import vllm_peer

    ((model, real),) = workloads.qwen_sized(models).items()
    sequences = list(map(on_gpu, workloads.drafts(real), ("bfloat16", "int32", "bfloat16")))
    for rows in workloads.STEP_ROWS:
        chosen = on_gpu(np.arange(rows // workloads.DRAFTED) % len(real), "int64")
        target, tokens, draft = (array[chosen] for array in sequences)
        for mode, settings in workloads.DRAFTS.items():
            labels = {"model": model, "dtype": "bfloat16", "rows": rows, "mode": mode, "by": peer}
            step = vllm_peer.verify_draft(tokens, draft, **settings)
            yield Job(labels, step, [target.flatten(0, 1)])


def head(peer: str, models: Models, selection: Selection) -> Iterator[Job]:
    """`torch.compile` on stored logits: log-probabilities, and the gradients of both factors."""
    rows, width = workloads.GPU_HIDDEN_SHAPE
    tokens = on_gpu(workloads.text_tokens(rows), "int64")
    normal = functools.partial(torch.randn, device=tokens.device, dtype=torch.bfloat16)
    hidden = normal(rows, width).requires_grad_()
    weights = (3 / width**0.5 * normal(workloads.QWEN_VOCAB, width)).requires_grad_()
    advantages = normal(rows).float()

    @torch.compile
    def loss(hidden: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        logits = torch.nn.functional.linear(hidden, weights).float()
        losses = torch.nn.functional.cross_entropy(logits, tokens, reduction="none")
        return (advantages * losses).sum()

    def step(factors: Any) -> Any:
        return torch.autograd.grad(loss(*factors), factors)

    labels = {"model": "random", "dtype": "bfloat16", "rows": rows, "mode": "logprob", "by": peer}
    yield Job(labels, step, [(hidden, weights)], torch_timing.with_scratch)


SUITES = {suite.__name__: suite for suite in (grid, rollouts, steps, drafts, head)}


def main(logits: str, suite: str, peer: str, selection: dict[str, Any]) -> None:
    models, chosen = workloads.load(Path(logits)), Selection(**selection)

    def run_all(emit: Callable[[dict[str, Any]], None], timed: bool) -> None:
        with recording_failure(emit, {"by": peer}):
            for job in SUITES[suite](peer, models, chosen):
                if chosen.wants(job.labels):
                    with recording_failure(emit, job.labels):  # Not every route takes every cell.
                        job.step(job.inputs[0])
                        if timed:
                            emit(job.labels | job.timer(job.step, job.inputs))

    run_all(lambda _: None, timed=False)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    print(READY, flush=True)
    if sys.stdin.readline():
        run_all(lambda record: print(json.dumps({"record": record}), flush=True), timed=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
