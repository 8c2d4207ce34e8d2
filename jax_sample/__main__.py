"""`python -m jax_sample`: tries each implementation on each device, or says why it is missing."""

import importlib.metadata
import platform
import sys
from typing import Any

import jax
import jaxlib.version
import numpy as np

from . import sample
from ._backends.choice import BACKENDS, why_unavailable
from ._backends.destination import Destination
from ._backends.ffi import modules
from ._spec.tuning import Implementation


def main() -> int:
    """Returns 1 if an implementation that should run fails. A missing one is no failure."""
    print(
        f"jax_sample {_version()}, jax {jax.__version__}, "
        f"jaxlib {jaxlib.version.__version__}, Python {platform.python_version()}"
    )
    print("CPU module:", modules.WHY_MISSING.get("cpu") or _describe_cpu_module())
    print("CUDA module:", modules.WHY_MISSING.get("cuda") or _describe_cuda_module())
    failed = False
    for device in dict.fromkeys([*jax.local_devices(), *_cpu_devices()]):
        print(f"{device} ({device.device_kind})")
        destination = Destination(str(device).partition(":")[0], device.client)
        for name in BACKENDS:
            if reason := why_unavailable(name, destination):
                print(f"  {name}: missing. {reason}")
            else:
                outcome = _try(device, name)
                print(f"  {name}: {outcome}")
                failed |= outcome != "ok"
    return int(failed)


def _version() -> str:
    try:
        return importlib.metadata.version("jax_sample")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _describe_cpu_module() -> str:
    return f"built, using {modules.cpu.instruction_sets()[-1]}"


def _describe_cuda_module() -> str:
    major, minor = divmod(modules.cuda.runtime_version // 10, 100)
    least = modules.cuda.least_compute_capability / 10
    return f"built with CUDA {major}.{minor}, for compute capability {least} and later"


def _cpu_devices() -> list[Any]:
    allowed = jax.config.values["jax_platforms"] or "cpu"
    return jax.local_devices(backend="cpu") if "cpu" in allowed else []


def _try(device: Any, implementation: Implementation) -> str:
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


if __name__ == "__main__":
    sys.exit(main())
