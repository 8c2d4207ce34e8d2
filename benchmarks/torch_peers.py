"""Times FlashInfer, vLLM and PyTorch, whichever are installed. Prints a JSON line for each time.

It is a program of its own, so that PyTorch and JAX never share a process.
"""

import functools
import importlib.util
import itertools
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import workloads
from results import recording_failure
from selection import Selection

INSTALLED = [name for name in ("flashinfer", "vllm", "torch") if importlib.util.find_spec(name)]
CALLS = 16
Routes = dict[str, Callable[[Any], Any]]
# A job's labels, and the function that measures it.
Jobs = Iterator[tuple[dict[str, Any], Callable[[], dict[str, float]]]]


def flashinfer(rows: int, temperature: float = 1, **filters: Any) -> Routes:
    import torch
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

    routes: Routes = {
        "own softmax": lambda x: draw(sampling.softmax(x.float(), temperature)),
        "torch softmax": lambda x: draw(tempered(x).softmax(-1, dtype=torch.float32)),
    }
    if top_k:
        direct = sampling.top_k_top_p_sampling_from_logits
        routes["from logits"] = lambda x: direct(tempered(x), top_k, top_p, **seeded)
    elif not filters:
        routes["from logits"] = functools.partial(sampling.sampling_from_logits, **seeded)
    return routes


def vllm(rows: int, logprobs: bool = False, **settings: Any) -> Routes:
    """Its Triton kernels, in the order in which its server calls them."""
    import torch
    from vllm.v1.sample.ops import topk_topp_triton
    from vllm.v1.worker.gpu.sample import gumbel, min_p

    if logprobs:
        from vllm.v1.worker.gpu.sample.logprob import compute_token_logprobs

    given = {
        name: torch.tensor(
            [value] * rows, dtype=torch.int32 if name == "top_k" else torch.float32
        ).cuda()
        for name, value in ({"temperature": 1} | settings).items()
    }
    requests = torch.arange(rows, dtype=torch.int32).cuda()
    seeds, positions = requests.long(), torch.zeros_like(requests, dtype=torch.int64)

    def draw(logits: Any) -> Any:
        if settings:  # its filters write to float32 logits
            logits = logits.to(torch.float32, copy=True)
        if "temperature" in settings:
            gumbel.apply_temperature(logits, requests, given["temperature"])
        if "min_p" in settings:
            min_p.apply_min_p(logits, requests, given["min_p"])
        if "top_p" in settings:
            logits = topk_topp_triton.apply_top_k_top_p_triton(
                logits, given.get("top_k"), given["top_p"], has_topp_only_rows="top_k" not in given
            )
        tokens = gumbel.gumbel_sample(
            logits, requests, given["temperature"], seeds, positions,
            apply_temperature=False, is_drafting=False,
        )  # fmt: skip
        return compute_token_logprobs(logits, tokens[:, None]) if logprobs else tokens

    return {"triton": draw}


def median_microseconds(run: Callable[[], Any], timings: int) -> float:
    import torch

    marks = [torch.cuda.Event(enable_timing=True) for _ in range(timings + 1)]
    for mark in marks:
        run()
        mark.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks))


def time_sampler(draw: Callable[[Any], Any], inputs: list[Any]) -> dict[str, float]:
    import torch

    draw(inputs[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for logits in itertools.islice(itertools.cycle(inputs), CALLS):
            draw(logits)
    return {"microseconds": median_microseconds(graph.replay, 5) / CALLS}


def sampler_jobs(
    routes: Callable[..., Routes], peer: str, modes: Any, shapes: Any, batches: int | None = None
) -> Jobs:
    import torch

    for (model, real), dtype, rows in itertools.product(*shapes):
        on_device = torch.tensor(real).to("cuda", getattr(torch, dtype))
        inputs = [on_device[chosen] for chosen in workloads.rotation(len(real), rows)[:batches]]
        for mode, settings in modes.items():
            for name, draw in routes(rows, **settings).items():
                labels = {"model": model, "dtype": dtype, "rows": rows, "mode": mode}
                yield (
                    labels | {"by": f"{peer}/{name}"},
                    functools.partial(time_sampler, draw, inputs),
                )


def grid(peer: str, models: dict[str, Any]) -> Jobs:
    shapes = models.items(), workloads.GPU_DTYPES, workloads.GPU_ROWS
    routes = {"flashinfer": flashinfer, "vllm": vllm}[peer]
    yield from sampler_jobs(routes, peer, workloads.MODES, shapes)


def rollouts(peer: str, models: dict[str, Any]) -> Jobs:
    shapes = workloads.rl_logits(models).items(), ["bfloat16"], workloads.GPU_ROLLOUT_ROWS
    routes = functools.partial(vllm, logprobs=True)
    yield from sampler_jobs(routes, peer, workloads.ROLLOUTS, shapes, workloads.ROLLOUT_BATCHES)


def time_head() -> dict[str, float]:
    """`torch.compile` on stored logits: log-probabilities, and the gradients of both factors."""
    import torch

    rows, width = workloads.GPU_HIDDEN_SHAPE
    on_gpu = {"device": "cuda", "dtype": torch.bfloat16}
    hidden = torch.randn(rows, width, **on_gpu).requires_grad_()
    head = (3 / width**0.5 * torch.randn(workloads.RL_VOCAB, width, **on_gpu)).requires_grad_()
    tokens = torch.tensor(workloads.text_tokens(rows), device="cuda", dtype=torch.int64)
    advantages = torch.randn(rows, device="cuda")

    @torch.compile
    def loss(hidden: Any, head: Any) -> Any:
        logits = torch.nn.functional.linear(hidden, head).float()
        losses = torch.nn.functional.cross_entropy(logits, tokens, reduction="none")
        return (advantages * losses).sum()

    def step() -> Any:
        return torch.autograd.grad(loss(hidden, head), (hidden, head))

    step()
    torch.cuda.reset_peak_memory_stats()
    # As in XLA's count, the operands and the two gradients are not scratch.
    not_scratch = torch.cuda.memory_allocated() + hidden.nbytes + head.nbytes
    microseconds = median_microseconds(step, 5)
    scratch = torch.cuda.max_memory_allocated() - not_scratch
    return {"microseconds": microseconds, "scratch_bytes": scratch}


def head(peer: str, models: dict[str, Any]) -> Jobs:
    labels = {"model": "random", "dtype": "bfloat16", "rows": workloads.GPU_HIDDEN_SHAPE[0]}
    yield labels | {"mode": "logprob", "by": f"{peer}/compile"}, time_head


SUITES = {
    "grid": (grid, ("flashinfer", "vllm")),
    "rollouts": (rollouts, ("vllm",)),
    "head": (head, ("torch",)),
}


def plan(suites: list[str], selection: Selection) -> list[tuple[str, str]]:
    """The pairs of a suite and a peer that there are to run."""
    return [
        (suite, peer)
        for suite in suites
        if suite in SUITES
        for peer in SUITES[suite][1]
        if peer in INSTALLED and selection.wants_any_route(peer)
    ]


def main(logits: str, suites: list[str], selection: dict[str, Any]) -> None:
    models, chosen = workloads.load(Path(logits)), Selection(**selection)

    def emit(suite: str, record: dict[str, Any]) -> None:
        print(json.dumps({"suite": suite, "record": record}), flush=True)

    for suite, peer in plan(suites, chosen):
        with recording_failure(functools.partial(emit, suite), {"by": peer}):
            for labels, measure in SUITES[suite][0](peer, models):
                if chosen.wants(labels):
                    # Not every route takes every cell.
                    with recording_failure(functools.partial(emit, suite), labels):
                        emit(suite, labels | measure())


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
