"""The processes that time the PyTorch peers, whichever of them are installed.

Triton compiles one kernel at a time, so there are several processes. They compile side by side
with JAX, and then take turns on the device.
"""

import contextlib
import dataclasses
import importlib.util
import json
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from results import Record
from selection import Selection

PROGRAM = Path(__file__).with_name("torch_peers.py")
READY = "compiled"
PEERS = {
    "grid": ("flashinfer", "vllm"),
    "steps": ("vllm",),
    "drafts": ("vllm",),
    "rollouts": ("vllm",),
    "head": ("torch",),
}
MOST_TIMING_SECONDS = 60


class Peer:
    """One process. If it hangs or dies, only its own times are missing."""

    def __init__(self, logits: Path, suite: str, name: str, selection: Selection) -> None:
        self.suite, self.name, self.is_ready = suite, name, False
        request = {"logits": str(logits), "suite": suite, "peer": name}
        request["selection"] = dataclasses.asdict(selection)
        command, pipe = [sys.executable, PROGRAM, json.dumps(request)], subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    @contextlib.contextmanager
    def _killed_after(self, seconds: float) -> Iterator[None]:
        timer = threading.Timer(seconds, self.process.kill)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def wait_until_compiled(self, seconds: float) -> None:
        with self._killed_after(seconds):
            self.is_ready = f"{READY}\n" in self.process.stdout

    def measure(self, add: Callable[[str, Record], None]) -> None:
        with self._killed_after(MOST_TIMING_SECONDS), self.process:
            if self.is_ready and self.process.poll() is None:
                print(file=self.process.stdin, flush=True)
                for line in self.process.stdout:
                    if line.startswith('{"record"'):
                        add(self.suite, json.loads(line)["record"])
        if code := self.process.returncode:
            stage = "timing" if self.is_ready else "compiling"
            add(self.suite, {"by": self.name, "error": f"Its process ended with {code} in {stage}"})


def start(
    logits: Path, models: Iterable[str], suites: Iterable[str], selection: Selection
) -> list[Peer]:
    # vLLM's kernels are compiled for each vocabulary, so each model of the grid gets a process.
    by_model = [
        dataclasses.replace(selection, only=selection.only | {"model": [model]})
        for model in models
        if selection.allows({"model": model})
    ]
    return [
        Peer(logits, suite, name, part)
        for suite in suites
        for name in PEERS.get(suite, ())
        if importlib.util.find_spec(name) and selection.wants_any_route(name)
        for part in (by_model if (suite, name) == ("grid", "vllm") else [selection])
    ]
