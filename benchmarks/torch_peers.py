"""Times FlashInfer and vLLM, whichever is installed, on the grid. Prints a JSON line for each time.

It is a program of its own, so that PyTorch and JAX never share a process.
"""

import functools
import importlib.util
import itertools
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import workloads

PEERS = [name for name in ("flashinfer", "vllm") if importlib.util.find_spec(name)]
CALLS = 16
Routes = dict[str, Callable[[Any], Any]]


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


def vllm(rows: int, **settings: Any) -> Routes:
    """Its Triton kernels, in the order in which its server calls them."""
    import torch
    from vllm.v1.sample.ops import topk_topp_triton
    from vllm.v1.worker.gpu.sample import gumbel, min_p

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
        return gumbel.gumbel_sample(
            logits, requests, given["temperature"], seeds, positions,
            apply_temperature=False, is_drafting=False,
        )  # fmt: skip

    return {"triton": draw}


def microseconds(draw: Callable[[Any], Any], inputs: list[Any]) -> float:
    import torch

    draw(inputs[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for logits in itertools.islice(itertools.cycle(inputs), CALLS):
            draw(logits)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) * 1e3 / CALLS


def main(folder: Path) -> None:
    import torch

    shapes = workloads.load(folder).items(), workloads.GPU_DTYPES, workloads.GPU_ROWS
    for (model, real), dtype, rows in itertools.product(*shapes):
        on_device = torch.tensor(real).to("cuda", getattr(torch, dtype))
        inputs = [on_device[chosen] for chosen in workloads.rotation(len(real), rows)]
        for (mode, settings), peer in itertools.product(workloads.MODES.items(), PEERS):
            for name, draw in {"flashinfer": flashinfer, "vllm": vllm}[peer](
                rows, **settings
            ).items():
                record = {
                    "model": model,
                    "dtype": dtype,
                    "rows": rows,
                    "mode": mode,
                    "by": f"{peer}/{name}",
                }
                try:
                    record["microseconds"] = microseconds(draw, inputs)
                except (
                    RuntimeError,
                    ValueError,
                    TypeError,
                ) as error:  # not every route takes every cell
                    record["refused"] = str(error)[:200]
                print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
