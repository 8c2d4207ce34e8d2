"""What a build does on machines that lack a tool. Nothing here compiles the kernels."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
NVCC = shutil.which("nvcc")
needs_nvcc = pytest.mark.skipif(not NVCC, reason="no nvcc")


def specifiers(requirements, python):
    return {
        requirement.name: requirement.specifier
        for requirement in map(Requirement, requirements)
        if not requirement.marker or requirement.marker.evaluate({"python_version": python})
    }


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14", "3.15"])
def test_the_headers_are_those_of_the_oldest_jaxlib_that_may_be_installed(python):
    (headers,) = specifiers(PYPROJECT["build-system"]["requires"], python)["jaxlib"]
    runtime = specifiers(PYPROJECT["project"]["dependencies"], python)
    (oldest,) = runtime.get("jaxlib", runtime["jax"])  # jax needs a jaxlib of its own version.
    assert (headers.operator, oldest.operator, headers.version) == ("==", ">=", oldest.version)


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def run(command, folder, **variables):
    """Runs with `folder` first on the PATH. Returns the status, and the output as one line."""
    inherited = {name: x for name, x in os.environ.items() if "CUDA" not in name}
    path = os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = inherited | {"PATH": path} | variables
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return result.returncode, " ".join((result.stdout + result.stderr).split())


def build_wheel(folder, **variables):
    pytest.importorskip("scikit_build_core")
    code = f"from scikit_build_core import build; build.build_wheel({str(folder)!r})"
    return run([sys.executable, "-P", "-c", code], folder, **variables)


def test_without_a_compiler_the_wheel_has_no_modules(tmp_path):
    status, output = build_wheel(tmp_path, CXX=str(tmp_path / "missing"))
    assert status == 0, output
    assert "Leaving out the native modules: there is no working C++ compiler" in output
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "jax_sample/__init__.py" in names
    assert not [name for name in names if name.endswith(".so")]


def test_without_a_compiler_asking_for_cuda_is_an_error(tmp_path):
    status, output = build_wheel(tmp_path, CXX=str(tmp_path / "missing"), JAX_SAMPLE_CUDA="ON")
    assert status != 0
    assert "Cannot build the native modules" in output


def configure(folder, *options, **variables):
    pytest.importorskip("cmake")
    command = ["cmake", "-B", folder / "build", "-DJAX_SAMPLE_NATIVE_TESTS=ON", *options]
    return run(command, folder, **variables)


def builds_cuda(folder):
    return any((folder / "build").rglob("cuda_kernels.dir"))


@needs_nvcc
@pytest.mark.parametrize("choice", ["AUTO", "ON"])
def test_an_old_nvcc_is_an_error_only_if_cuda_was_asked_for(tmp_path, choice):
    # CMake takes a compiler's version from these macros.
    version = {"__CUDACC_VER_MAJOR__": 12, "__CUDACC_VER_MINOR__": 4}
    header = tmp_path / "version.h"
    header.write_text("".join(f"#undef {n}\n#define {n} {x}\n" for n, x in version.items()))
    old = script(tmp_path / "nvcc", f'exec {NVCC} -include {header} "$@"')
    status, output = configure(tmp_path, f"-DJAX_SAMPLE_CUDA={choice}", CUDACXX=old)
    assert re.search(r"the CUDA module: it needs nvcc 12\.8 or later, and \S+ is 12\.4", output)
    assert (status == 0) == (choice == "AUTO")
    assert not builds_cuda(tmp_path)


@needs_nvcc
@pytest.mark.parametrize(
    ("nvidia_smi", "architectures"),
    [
        (r"printf '8.6\n6.1\n8.6\n99.0\n'", "86;90-virtual"),
        ("echo 'NVML library version: 580.1'; exit 18", "75-virtual;90"),
    ],
    ids=["cards", "no-driver"],
)
def test_the_default_architectures_are_the_cards_present(tmp_path, nvidia_smi, architectures):
    script(tmp_path / "nvidia-smi", nvidia_smi)
    status, output = configure(tmp_path, CUDAARCHS="80")
    if "Leaving out the CUDA module" in output:
        pytest.skip("this nvcc cannot build the module")
    assert status == 0, output
    assert f"CUDA architectures: {architectures} " in output
    assert builds_cuda(tmp_path)
