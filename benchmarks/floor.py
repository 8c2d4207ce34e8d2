"""One read of the logits: floor.cu on a GPU with nvcc at hand, and else XLA's maximum."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp


@functools.cache
def _register() -> None:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder) / "floor.so", Path(__file__).with_suffix(".cu")
        options = ["-w", "-O3", "-arch=sm_80", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(
            ["nvcc", *options, "-I", jax.ffi.include_dir(), source, "-o", library], check=True
        )
        handler = ctypes.CDLL(str(library)).read_floor
    jax.ffi.register_ffi_target("read_floor", jax.ffi.pycapsule(handler), platform="CUDA")


def read(_: jax.Array, logits: jax.Array) -> jax.Array:
    if jax.default_backend() != "gpu" or not shutil.which("nvcc"):
        return logits.max(-1)
    _register()
    result = jax.ShapeDtypeStruct((1,), jnp.int32)
    return jax.ffi.ffi_call("read_floor", result)(logits)
