"""What needs a process of its own: installing, distributed JAX, and the self-check."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

CLEAN = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}


def start(*arguments, folder, **environment):
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env=CLEAN | environment,
        stdout=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        output = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def test_the_self_check(tmp_path):
    output = finish(start("-m", "jax_sample", folder=tmp_path))
    for expected in (
        "jaxlib",
        "cpu:0",
        "fused: ok",
        "cub: missing. It is only for cuda",
        "xla: ok",
    ):
        assert expected in output


OLD_JAX = """
import jax
jax.__version__, jax.__version_info__ = "0.9.12", (0, 9, 12)
try:
    import jax_sample
except ImportError as error:
    print(error)
print("sum", jax.numpy.arange(4).sum())
"""


def test_an_old_jax_is_refused_and_jax_still_works(tmp_path):
    output = finish(start("-c", OLD_JAX, folder=tmp_path, JAX_PLATFORMS="cpu"))
    assert "needs jax 0.10.2 or later, and found 0.9.12" in output
    assert "sum 6" in output


DRAW_TWICE = """
import warnings, jax, numpy as np
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    import jax_sample
    for size in (3, 4):
        print("token", jax_sample.sample(jax.random.key(0), np.float32(range(size)), top_k=1))
print(len(warned), "warning:", warned[0].message)
"""

UNBUILT = """
import sys
sys.modules["jax_sample._cpu"] = sys.modules["jax_sample._cuda"] = None
"""

REFUSING_JAXLIB = """
import jaxlib._jax
register = jaxlib._jax.register_custom_call_target
def refuse_ours(name, *rest):
    if name.startswith("jax_sample"):
        raise jaxlib._jax.JaxRuntimeError("the handler's API version is incompatible")
    register(name, *rest)
jaxlib._jax.register_custom_call_target = refuse_ours
"""


MOVED_FUNCTION = """
import jax, jaxlib._jax
jax.devices()
del jaxlib._jax.register_custom_call_target
"""


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        (UNBUILT, "CPU module was not built"),
        (REFUSING_JAXLIB, "refuses it .*API version is incompatible"),
        (MOVED_FUNCTION, "has moved a function .*register_custom_call_target"),
    ],
    ids=["unbuilt", "refused", "moved"],
)
def test_with_no_usable_module_it_runs_xla_and_warns_once(tmp_path, setup, reason):
    output = finish(start("-c", setup + DRAW_TWICE, folder=tmp_path, JAX_PLATFORMS="cpu"))
    assert re.search(f"token 2\ntoken 3\n1 warning: .*{reason}.*pip install", output)


def test_a_checkout_refuses_a_module_from_other_sources(tmp_path):
    for folder in ("jax_sample", "xla_ffi"):
        shutil.copytree(Path(__file__).parents[2] / folder, tmp_path / folder)
    assert "fused: ok" in finish(start("-m", "jax_sample", folder=tmp_path, JAX_PLATFORMS="cpu"))
    with (tmp_path / "xla_ffi" / "core" / "rule.h").open("a") as source:
        source.write("// A change.")
    output = finish(start("-c", DRAW_TWICE, folder=tmp_path, JAX_PLATFORMS="cpu"))
    assert re.search("token 3\n1 warning: .*built from other sources.*pip install", output)


ONE_OF_TWO = """
import functools, sys
import jax, numpy as np
from jax.sharding import NamedSharding, PartitionSpec as P
import jax_sample

jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
logits = np.random.default_rng(0).normal(size=(8, 1000)).astype(np.float32)
draw = functools.partial(jax_sample.sample, np.uint32([0, 7]), top_p=0.9)
expected = np.array(draw(logits))

def spread(*spec):
    sharding = NamedSharding(mesh, P(*spec))
    return jax.make_array_from_callback(logits.shape, sharding, logits.__getitem__)

by_shard = functools.partial(draw, vocab_axis="x")
split = jax.shard_map(by_shard, mesh=mesh, in_specs=P(None, "x"), out_specs=P())
for tokens in (jax.jit(draw)(spread("x")), jax.jit(split)(spread(None, "x"))):
    for shard in tokens.addressable_shards:
        np.testing.assert_array_equal(shard.data, expected[shard.index])

loss = lambda x: jax_sample.log_prob(x, np.arange(8) * 125, kind="raw").sum()
expected = np.array(jax.grad(loss)(logits))
for shard in jax.jit(jax.grad(loss))(spread(None, "x")).addressable_shards:
    assert shard.data.shape == (8, 250)
    np.testing.assert_allclose(shard.data, expected[shard.index], atol=1e-6)
print("agreed on", jax.device_count(), "devices")
"""


def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = {"folder": tmp_path, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    processes = [start("-c", ONE_OF_TWO, address, rank, **options) for rank in "01"]
    try:
        for process in processes:
            assert "agreed on 4 devices" in finish(process)
    finally:
        for process in processes:
            process.kill()
