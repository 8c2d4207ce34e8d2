"""One read of the logits: floor.cu on a GPU where it could be built, and else XLA's maximum."""

import ctypes
import functools
import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp

SOURCE = Path(__file__).with_suffix(".cu")
LIBRARY = Path(__file__).parents[1] / "output" / f"floor-jax-{jax.__version__}.so"


def build() -> None:
    is_current = LIBRARY.exists() and LIBRARY.stat().st_mtime >= SOURCE.stat().st_mtime
    if not is_current and shutil.which("nvcc"):
        LIBRARY.parent.mkdir(exist_ok=True)
        options = ["-w", "-O3", "-arch=sm_80", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(
            ["nvcc", *options, "-I", jax.ffi.include_dir(), SOURCE, "-o", LIBRARY], check=True
        )


@functools.cache
def _register() -> None:
    handler = ctypes.CDLL(str(LIBRARY)).read_floor
    jax.ffi.register_ffi_target("read_floor", jax.ffi.pycapsule(handler), platform="CUDA")


def read(_: jax.Array, logits: jax.Array) -> jax.Array:
    if jax.default_backend() != "gpu" or not LIBRARY.exists():
        return logits.max(-1)
    _register()
    return jax.ffi.ffi_call("read_floor", jax.ShapeDtypeStruct((1,), jnp.int32))(logits)
