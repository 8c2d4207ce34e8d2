"""Loads the compiled modules and registers their handlers with XLA.

`cpu` and `cuda` are the modules. One that cannot be used is None, and `WHY_MISSING` has the reason.
"""

import hashlib
import importlib
import importlib.util
import pkgutil
import sys
from pathlib import Path
from typing import Any

import jax
import jaxlib.version

# Exported programs store these names. A change to a target's calling convention needs a new one.
TARGETS = {"fused": "jax_sample_fused_v2", "cub": "jax_sample_cub_v2"}
# Only stored programs call these, and they lead to the same handlers.
STORED_TARGETS = {"fused": "jax_sample_fused_v1", "cub": "jax_sample_cub_v1"}

_REINSTALL = "pip install -v --force-reinstall --no-deps <jax_sample's folder or git URL>"
_HOW_TO_BUILD = {
    "cpu": f"To build it, install GCC or Clang and run: {_REINSTALL}",
    "cuda": (
        "To build it, put nvcc 12.8 or later on the PATH, of CUDA 12 if you use jax[cuda12], and "
        f"run: {_REINSTALL}. With jax[cuda13], setting JAX_SAMPLE_CUDA=WHEELS fetches nvcc for you."
    ),
}

_SOURCES = Path(__file__).parents[3] / "xla_ffi"  # Only a checkout has them.

WHY_MISSING: dict[str, str] = {}


def _load(platform: str, routes: tuple[str, ...]) -> Any:
    name, subject = f"jax_sample._{platform}", f"The compiled {platform.upper()} module"
    if not importlib.util.find_spec(name):
        WHY_MISSING[platform] = f"{subject} was not built. {_HOW_TO_BUILD[platform]}"
        return None
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        WHY_MISSING[platform] = f"{subject} does not load ({error}). {_HOW_TO_BUILD[platform]}"
        return None
    if _SOURCES.is_dir() and getattr(module, "source_digest", None) != _source_digest():
        WHY_MISSING[platform] = (
            f"{subject}, {module.__file__}, was built from other sources than this checkout's "
            f"{_SOURCES}. To build it again, run: {_REINSTALL}"
        )
        return None
    if obstacle := _obstacle_in_jaxlib(f"jax_sample_{platform}_trial", module):
        WHY_MISSING[platform] = f"{subject} {obstacle}"
        return None
    for route in routes:
        for target in (TARGETS[route], STORED_TARGETS[route]):
            xla_platform = "CUDA" if platform == "cuda" else platform
            jax.ffi.register_ffi_target(target, getattr(module, route), platform=xla_platform)
            jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return module


def _source_digest() -> str:
    """As xla_ffi/CMakeLists.txt works it out."""
    files = (path for path in _SOURCES.rglob("*") if path.suffix in (".h", ".cc", ".cu", ".cuh"))
    digests = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in files)
    return hashlib.sha256(";".join(digests).encode()).hexdigest()


def _obstacle_in_jaxlib(trial_name: str, module: Any) -> str:
    """The end of a sentence about the module, and the remedy. It is "" if jaxlib takes the module.

    `jax.ffi` puts off a registration until its backend starts, and if it fails then, no JAX program
    can run at all. So the handler is first registered directly, under a name that nothing calls.
    """
    version = jaxlib.version.__version__
    try:
        from jaxlib._jax import register_custom_call_target  # type: ignore
    except ImportError as error:
        return (
            f"cannot be tried on jaxlib {version}, which has moved a function that jax_sample uses "
            f"({error}). Upgrade jax_sample, or pip install an earlier jax."
        )
    try:
        register_custom_call_target(trial_name, module.fused, "cpu", 1)
    except RuntimeError as error:
        return (
            f"was built for version {'.'.join(map(str, module.ffi_version))} of XLA's FFI, and "
            f"jaxlib {version} refuses it ({error}). To build it for this jaxlib, add "
            f"--no-build-isolation to: {_REINSTALL}"
        )
    return ""


# In a checkout, Python finds the sources first. The compiled modules are in the installed copy.
_package = sys.modules["jax_sample"]
_package.__path__ = pkgutil.extend_path(_package.__path__, "jax_sample")

cpu = _load("cpu", ("fused",))
cuda = _load("cuda", ("fused", "cub"))
