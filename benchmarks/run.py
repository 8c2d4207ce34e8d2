"""Times jax_sample beside plain JAX, FlashInfer and vLLM on JAX's default device."""

import argparse
import concurrent.futures
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# Even one kernel should replay as a CUDA graph, and PyTorch needs some of the card's memory.
os.environ["XLA_FLAGS"] = f"--xla_gpu_graph_min_graph_size=1 {os.environ.get('XLA_FLAGS', '')}"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import end_to_end
import jax
import make_logits
import report
import suites
import torch_peers
import workloads
from timing import Job
from tqdm import tqdm

HERE = Path(__file__).parent


def measure(name: str, jobs: Iterable[Job]) -> list[dict[str, Any]]:
    # Compiling takes longer than timing, so it runs in threads, and ends before any timing starts.
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        started = [
            (job, pool.submit(job.lower().compile)) for job in tqdm(jobs, f"{name}: tracing")
        ]
        programs = [(job, future.result()) for job, future in tqdm(started, f"{name}: compiling")]
    return [
        job.labels | {"microseconds": job.microseconds(program)}
        for job, program in tqdm(programs, f"{name}: timing")
    ]


def measure_peers(logits: Path) -> list[dict[str, Any]]:
    command = [sys.executable, torch_peers.__file__, str(logits)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = tqdm(process.stdout, " and ".join(torch_peers.PEERS))
        records = [json.loads(line) for line in lines if line.startswith("{")]
    if process.returncode:
        print("The PyTorch peers failed, so some of their times are missing.", file=sys.stderr)
    return records


def main() -> None:
    device = jax.devices()[0]
    timed = {suite.__name__: suite for suite in suites.SUITES[device.platform]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logits", type=Path, help="a folder of [rows, V] .npy files, one a model")
    parser.add_argument("--output", type=Path, default=HERE / "output" / "results.json")
    names = [*timed, "decoding", "eager"]
    parser.add_argument("--suites", nargs="+", choices=[*names, "all"], default=["grid"])
    options = parser.parse_args()

    logits = options.logits or HERE / "logits"
    if not options.logits and len(workloads.load(logits)) < len(make_logits.MODELS):
        make_logits.save_all(logits)
    if not (models := workloads.load(logits)):
        parser.error(f"{logits} has no .npy file")

    results = {"device": device.device_kind, "jax": jax.__version__, "suites": {}}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for name in names if "all" in options.suites else options.suites:
        if name == "decoding":
            records = list(tqdm(end_to_end.decoding(models[min(models)]), name))
        elif name == "eager":
            records = list(end_to_end.eager())
        else:
            records = measure(name, timed[name](models))
        if name == "grid" and device.platform == "gpu" and torch_peers.PEERS:
            records += measure_peers(logits)
        results["suites"][name] = records
        options.output.write_text(json.dumps(results, indent=1))
    print(report.write(options.output))
    print(f"Wrote {options.output}, and its tables and plot beside it.")


if __name__ == "__main__":
    main()
