"""One read of the logits: floor.cu on a GPU with nvcc at hand, and else XLA's maximum."""

import concurrent.futures
import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp


def _has_kernel() -> bool:
    return jax.default_backend() == "gpu" and shutil.which("nvcc") is not None


@functools.cache
def build() -> concurrent.futures.Future[None]:
    """Starts nvcc in the background, since it takes seconds."""
    return concurrent.futures.ThreadPoolExecutor(1).submit(_compile_and_register)


def _compile_and_register() -> None:
    if not _has_kernel():
        return
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder) / "floor.so", Path(__file__).with_suffix(".cu")
        options = ["-w", "-O3", "-arch=sm_80", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(
            ["nvcc", *options, "-I", jax.ffi.include_dir(), source, "-o", library], check=True
        )
        handler = ctypes.CDLL(str(library)).read_floor
    jax.ffi.register_ffi_target("read_floor", jax.ffi.pycapsule(handler), platform="CUDA")


def read(_: jax.Array, logits: jax.Array) -> jax.Array:
    if not _has_kernel():
        return logits.max(-1)
    build().result()
    result = jax.ShapeDtypeStruct((1,), jnp.int32)
    return jax.ffi.ffi_call("read_floor", result)(logits)
