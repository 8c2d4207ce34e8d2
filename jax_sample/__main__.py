"""`python -m jax_sample`: lists versions, devices and implementations, and tries each."""

import importlib.metadata
import platform
import sys
from typing import Any

import jax
import jaxlib.version
import numpy as np

from . import sample
from ._backends import BACKENDS
from ._backends.destination import Destination
from ._backends.ffi import modules


def _check(device: Any, implementation: Any) -> str:
    logits = np.random.default_rng(0).normal(size=(8, 1001)).astype(np.float32)
    top_50 = np.where(logits >= np.sort(logits)[:, -50:-49], logits, -np.inf)
    try:
        with jax.default_device(device), jax.threefry_partitionable(True):
            expected = jax.random.categorical(jax.random.key(0, impl="threefry2x32"), top_50)
            key = jax.random.key(0, impl="threefry2x32")
            tokens = sample(key, logits, top_k=50, implementation=implementation)
            return "ok" if np.array_equal(tokens, expected) else f"WRONG: {tokens}, not {expected}"
    except jax.errors.JaxRuntimeError as error:
        return f"FAILED: {error}"


def main() -> int:
    print(
        f"jax_sample {importlib.metadata.version('jax_sample')}, jax {jax.__version__}, "
        f"jaxlib {jaxlib.version.__version__}, Python {platform.python_version()}"
    )
    print(f"CPU module: built, using {modules.cpu.instruction_sets()[-1]}")
    print(
        "CUDA module:",
        "built" if modules.BUILT["cuda"] else f"not built. {modules.HOW_TO_GET_CUDA}",
    )
    outcomes = []
    for device in dict.fromkeys([*jax.local_devices(), *_cpu_devices()]):
        print(f"{device} ({device.device_kind})")
        destination = Destination(str(device).split(":")[0])
        for implementation in (name for name in BACKENDS if BACKENDS[name].runs_on(destination)):
            outcomes.append(_check(device, implementation))
            print(f"  {implementation}: {outcomes[-1]}")
    return int(set(outcomes) != {"ok"})


def _cpu_devices() -> list[Any]:
    allowed = jax.config.values["jax_platforms"] or "cpu"
    return jax.local_devices(backend="cpu") if "cpu" in allowed else []


if __name__ == "__main__":
    sys.exit(main())
