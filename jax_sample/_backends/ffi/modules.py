"""Loads the native modules and registers their handlers with XLA."""

import importlib
import importlib.util
import pkgutil
import sys

import jax

# Exported programs store these names. A change to a target's calling convention needs a new one.
TARGETS = {"fused": "jax_sample_fused_v1", "cub": "jax_sample_cub_v1"}

HOW_TO_GET_CUDA = (
    "Reinstall jax_sample with nvcc on the PATH, or with NVIDIA's compiler wheels: "
    "JAX_SAMPLE_CUDA=WHEELS pip install --force-reinstall --no-deps <its folder or git URL>"
)

# In a checkout, Python finds the sources first. The compiled modules are in the installed copy.
_package = sys.modules["jax_sample"]
_package.__path__ = pkgutil.extend_path(_package.__path__, "jax_sample")

cpu = importlib.import_module("jax_sample._cpu")
jax.ffi.register_ffi_target(TARGETS["fused"], cpu.fused, platform="cpu")

BUILT = {"cpu": True, "cuda": bool(importlib.util.find_spec("jax_sample._cuda"))}

if BUILT["cuda"]:
    _cuda = importlib.import_module("jax_sample._cuda")
    for _name, _target in TARGETS.items():
        jax.ffi.register_ffi_target(_target, getattr(_cuda, _name), platform="CUDA")

for _target in TARGETS.values():
    jax.ffi.register_ffi_target_as_batch_partitionable(_target)
