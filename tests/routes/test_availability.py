"""Where the native code cannot run, "xla" does, with one warning that says why and what to do."""

import dataclasses
import functools
import types
import warnings

import pytest
from support import custom_calls, key, normal

from jax_sample import sample
from jax_sample._backends import choice
from jax_sample._backends.destination import Destination
from jax_sample._backends.ffi import modules


@dataclasses.dataclass(frozen=True)
class Gpu:
    local_hardware_id: int
    compute_capability: str
    device_kind: str = "Some GPU"


@dataclasses.dataclass(eq=False)
class Client:
    gpus: list
    attached: bool = True

    def devices(self):
        return self.gpus

    def local_devices(self):
        return self.gpus if self.attached else []


@pytest.fixture(autouse=True)
def _forget_warnings():
    choice._warn_once.cache_clear()


@pytest.fixture
def choose(monkeypatch):
    """Chooses for GPUs of the given capabilities. The driver of any but the first is too old."""
    module = types.SimpleNamespace(
        least_compute_capability=75,
        runtime_version=13000,
        why_unusable=lambda ordinal: "CUDA driver version is insufficient" if ordinal else "",
    )
    monkeypatch.setattr(modules, "cuda", module)
    monkeypatch.setattr(modules, "WHY_MISSING", {})

    def choose(asked, *capabilities, attached=True):
        client = Client([Gpu(*gpu) for gpu in enumerate(capabilities)], attached)
        return choice.choose(asked, Destination("cuda", client))

    return choose


@pytest.mark.parametrize("capability", ["7.5", "9.0", "12.0"])
def test_a_gpu_that_the_kernels_run_on(choose, capability):
    with warnings.catch_warnings(action="error"):
        assert choose(None, capability) == "fused"
        assert choose("cub", capability) == "cub"
        assert choose(None, capability, capability, attached=False) == "fused"


@pytest.mark.parametrize(
    ("capabilities", "attached", "message"),
    [
        (["7.0"], True, r"compute capability 7\.0.*need 7\.5"),
        (["6.1"], False, r"compute capability 6\.1.*need 7\.5"),
        (["9.0", "9.0"], True, r"CUDA 13\.0.*insufficient.*jax\[cuda12\].*CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_gpu_that_they_do_not(choose, capabilities, attached, message):
    with pytest.warns(UserWarning, match=message) as warned:
        chosen = [choose(None, *capabilities, attached=attached) for _ in range(2)]
    assert (chosen, len(warned)) == (["xla", "xla"], 1)
    with pytest.raises(ValueError, match=f"'fused' cannot run on cuda.*{message}"):
        choose("fused", *capabilities, attached=attached)
    with warnings.catch_warnings(action="error"):
        assert choose("xla", *capabilities, attached=attached) == "xla"


def test_a_program_for_cuda_without_the_module(monkeypatch):
    monkeypatch.setitem(modules.WHY_MISSING, "cuda", "It was not built.")
    with pytest.warns(UserWarning, match="slower.*not built") as warned:
        calls = [custom_calls(sample, key(0), normal(size), platform="cuda") for size in (11, 12)]
    assert (calls, len(warned)) == ([[], []], 1)


@pytest.mark.parametrize(("platform", "asked"), [("cpu", "cub"), ("tpu", "fused")])
def test_an_implementation_that_the_platform_lacks(platform, asked):
    draw = functools.partial(sample, implementation=asked)
    with pytest.raises(ValueError, match=rf"'{asked}' cannot run on.*only for.*cuda"):
        custom_calls(draw, key(0), normal(9), platform=platform)


def test_a_platform_with_no_native_code_gets_no_warning():
    with warnings.catch_warnings(action="error"):
        assert custom_calls(sample, key(0), normal(9), platform="tpu") == []
