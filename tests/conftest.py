import os

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax
import pytest
from support import transfer_guard

from jax_sample._backends.ffi import modules
from jax_sample._spec.tuning import Tuning

if modules.cpu is None:
    pytest.exit(f"The tests need the native code. {modules.WHY_MISSING['cpu']}")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")

ON_GPU = jax.default_backend() == "gpu"
IMPLEMENTATIONS = ["fused", "cub", "xla"] if ON_GPU else ["fused", "xla"]

# The other ways that "fused" can run here. A test that takes `route` runs on these too.
if ON_GPU:
    TUNINGS = {
        "no-clusters": {"cluster_blocks": 1},
        "8x128": {"cluster_blocks": 8, "block_threads": 128},
    }
else:
    TUNINGS = {name: {"instruction_set": name} for name in modules.cpu.instruction_sets()[:-1]}
# A test of the draw itself takes `draw_route`, which adds the GPU's other ways to make it.
DRAW_TUNINGS = {
    "1x256": {"cluster_blocks": 1, "block_threads": 256},
    "tile-per-block": {"block_tiles": 1},
    "tile-per-warp": {"block_tiles": 8},
}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--transfer-guard", action="store_true", help="guard every public call")


def pytest_configure(config):
    if config.getoption("--transfer-guard"):
        transfer_guard.install()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))
        if item.get_closest_marker("gpu") and not ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=IMPLEMENTATIONS)
def implementation(request):
    return request.param


@pytest.fixture(params=IMPLEMENTATIONS[:-1])
def native(request):
    return request.param


def _route_fixture(tunings):
    @pytest.fixture(params=[*IMPLEMENTATIONS, *(f"fused:{name}" for name in tunings)])
    def fixture(request):
        name, _, tuning = request.param.partition(":")
        return Tuning(name, **tunings[tuning]) if tuning else name

    return fixture


route = _route_fixture(TUNINGS)
draw_route = _route_fixture(TUNINGS | DRAW_TUNINGS if ON_GPU else TUNINGS)


@pytest.fixture
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(autouse=True, scope="module")
def _forget_programs():
    """Each compiled CPU program holds memory mappings, of which a process has only so many."""
    yield
    jax.clear_caches()
