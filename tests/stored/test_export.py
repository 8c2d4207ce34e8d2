"""`jax.export`, and the stored programs, which must run for as long as JAX loads them.

`PYTHONPATH=tests python tests/stored/test_export.py` stores those that are missing. Run it on the
oldest jax, and never rewrite one. JAX promises to load a program for six months. When it refuses
one, delete the program and keep its calls, which test_stored_calls.py goes on checking.
"""

import contextlib
import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same, normal, oracle

import jax_sample
from jax_sample._backends.ffi import modules

STORED = Path(__file__).parent / "exported"
STORED_TILES = STORED / "jax_sample_fused_v1_tiles"
STORED_STEPS = STORED / "jax_sample_fused_v2_steps"
STORED_SPECULATION = STORED / "jax_sample_fused_v2_speculation"
TARGETS = [*modules.STORED_TARGETS.values(), *modules.TARGETS.values()]
LONG_ROW = 5120  # which takes a workspace on a GPU
FILTERS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01}
BITMASK = np.full(10, -5, np.int32)
needs_cuda_module = pytest.mark.skipif(modules.cuda is None, reason="no CUDA module")


def every_function(words, logits, implementation=None):
    filters = {**FILTERS, "bitmask": BITMASK, "implementation": implementation}
    report = jax_sample.sample_with_logprobs(
        words, logits, kind="tempered", top_n=3, mode="high", **filters
    )
    return {
        "token": jax_sample.sample(words, logits, temperature_last=True, **filters),
        "greedy": jax_sample.sample(words, logits, temperature=0, implementation=implementation),
        "report": report,
        "filtered": jax_sample.filter_logits(logits, **filters),
        "logprob": jax_sample.log_prob(logits, report.token, kind="raw", **filters),
        "picked": jax_sample.random_sample(logits, 0.7, 0.9, 40, implementation=implementation),
        "verified": jax_sample.verify_draft(
            words, jnp.stack([logits, logits], 1), report.token[:, None], logits[:, None], **filters
        ),
    }


def tiled_draws(words, logits, implementation=None):
    """Those that take a workspace on a GPU, if the rows are long."""
    ways = [{}, {"min_p": 0.01}, {"temperature": 0}]
    return [jax_sample.sample(words, logits, **way, implementation=implementation) for way in ways]


def reinforcement_learning(words, logits, implementation=None):
    """The calls of the second targets, and `score`, with and without a head and a gradient."""
    by = {"implementation": implementation}
    capped = jax_sample.Logits(logits, soft_cap=7.5, vocab_size=logits.shape[-1] - 11)
    rollout = jax_sample.sample_with_logprobs(
        words, capped, kind="filtered", top_n=3, mode="cdf", top_p=0.9, **by
    )

    def from_hidden_states(hidden):
        unstored = jax_sample.Logits(hidden, head=normal(4, logits.shape[-1], scale=0.1))
        scores = jax_sample.score(unstored, rollout.token, kind="raw", **by)
        return (scores.logprob + scores.entropy).sum()

    with jax.default_matmul_precision("highest"):
        gradient = jax.grad(from_hidden_states)(logits[:, :4])
    return {
        "token": jax_sample.sample(words, logits, mode="cdf", **by),
        "rollout": rollout,
        "filtered": jax_sample.filter_logits(capped, top_k=40, **by),
        "scores": jax_sample.score(logits, rollout.top_tokens, kind="raw", top_n=2, **by),
        "capped": jax_sample.score(capped, rollout.token, kind="tempered", temperature=0.8, **by),
        "gradient": gradient,
    }


def serving_steps(words, logits, implementation=None):
    """The calls that "fused" takes whole: edits, a verification, and a long list."""
    by, history = {"implementation": implementation}, jnp.argmax(logits, -1, keepdims=True)
    penalties = jax_sample.Penalties(history, history + 1, repetition=2, presence=1, frequency=0.5)
    edited = jax_sample.Logits(logits, bias=([7, 9], [20, -np.inf]), penalties=penalties)
    target = jax_sample.Logits(jnp.stack([logits, logits], 1), penalties=penalties)
    return {
        "step": jax_sample.sample_with_logprobs(
            words, edited, kind="raw", top_n=3, **FILTERS, **by
        ),
        "verified": jax_sample.verify_draft(words, target, history, logits[:, None], **by),
        "list": jax_sample.top_tokens(logits, 2049, **by)[:, -3:],
    }


def speculation(words, logits, implementation=None):
    """A tree, and a block of drafts from a reduced vocabulary."""
    tokens = jnp.argmax(logits, -1, keepdims=True).repeat(3, -1)
    penalties = jax_sample.Penalties(tokens[:, :1], frequency=0.5)
    target = jax_sample.Logits(jnp.stack([logits] * 3, 1), penalties=penalties)
    options = {"kind": "raw", "top_n": 2, "temperature": 0.3, "implementation": implementation}
    draft = {"method": "block", "draft_vocab": np.arange(1, logits.shape[-1], 2)}
    return (
        jax_sample.verify_tree(words, target, tokens, [-1, 0, 1], **options),
        jax_sample.verify_draft_with_logprobs(
            words, target, tokens[:, 1:], target.values[:, 1:, 1::2], **draft, **options
        ),
    )


def described_halves(dtype):
    """A `Logits` as a program's argument."""
    penalties = jax_sample.Penalties(np.int32([[5], [7], [7]]), presence=np.float32(0.5))
    rows = np.round(8 * normal(3, LONG_ROW)) / 8
    return jax_sample.Logits(rows.astype(dtype), soft_cap=30.0, penalties=penalties)


def half_precision(words, described, implementation=None):
    """The routes of a 16-bit type, and a draft with a soft cap and padding of its own."""
    by, logits = {"implementation": implementation}, described.values
    draft = jax_sample.Logits(logits[:, None], soft_cap=7.5, vocab_size=LONG_ROW - 11)
    token = jax_sample.sample(words, logits, **by)
    return {
        "scores": jax_sample.score(logits, token, kind="raw", **by),
        "step": jax_sample.sample_with_logprobs(words, described, kind="raw", **FILTERS, **by),
        "verified": jax_sample.verify_draft(
            words, jnp.stack([logits, logits], 1), token[:, None], draft, **by
        ),
    }


def export(function, platforms, rows="rows", vocab=301):
    checks = jax_sample.export_checks()
    shapes = (
        jax.ShapeDtypeStruct((2,), jnp.uint32),
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{rows}, {vocab}"), jnp.float32),
    )
    return jax.export.export(jax.jit(function), platforms=platforms, disabled_checks=checks)(
        *shapes
    )


def load(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


def check_every_function(exported, rows):
    words, logits = np.uint32([1, 2]), normal(rows, 301)
    got = jax.device_get(exported.call(words, logits))
    kept = oracle.rows(logits, **FILTERS, bitmask=BITMASK)
    counts = support.check_filtered(got["filtered"], kept)
    support.check_logprobs(got["report"], kept, counts, "tempered")
    jax.tree.map(support.assert_close, got, jax.device_get(every_function(words, logits)))


def test_a_stored_program_still_runs(native):
    exported = load(STORED / modules.STORED_TARGETS[native])
    for rows in (1, 5):
        check_every_function(exported, rows)


def check_against_xla(exported, function, logits):
    """A stored `Score` has only the fields that it had then."""

    def is_score(x):
        return hasattr(x, "entropy")

    def check(got, expected):
        if not is_score(got):
            return support.assert_close(got, expected)
        for name in ("logprob", "entropy", "rank", "top_tokens", "top_logprobs"):
            support.assert_close(getattr(got, name), getattr(expected, name))

    given = np.uint32([1, 2]), logits
    results = exported.call(*given), jax.jit(function, static_argnums=2)(*given, "xla")
    jax.tree.map(check, *jax.device_get(results), is_leaf=is_score)


def test_a_stored_program_of_the_second_targets_still_runs(native):
    exported = load(STORED / modules.TARGETS[native])
    check_against_xla(exported, reinforcement_learning, normal(5, LONG_ROW))


@pytest.mark.parametrize(
    ("path", "function"), [(STORED_STEPS, serving_steps), (STORED_SPECULATION, speculation)]
)
def test_a_stored_program_of_a_servers_steps_still_runs(path, function):
    check_against_xla(load(path), function, normal(5, LONG_ROW))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_stored_program_takes_and_gives_pytrees_that_have_since_grown(dtype):
    exported = load(STORED / f"jax_sample_fused_v2_{dtype}")
    check_against_xla(exported, half_precision, described_halves(dtype))


@needs_cuda_module
def test_reinforcement_learning_for_three_platforms():
    exported = export(reinforcement_learning, ("cpu", "cuda", "tpu"))
    loaded = jax.export.deserialize(exported.serialize())
    check_against_xla(loaded, reinforcement_learning, normal(3, 301))


def test_a_stored_program_with_tiles_still_runs():
    exported = load(STORED_TILES)
    assert "?x96xui8" in exported.mlir_module()
    for rows in (1, 300):
        given = np.uint32([1, 2]), normal(rows, LONG_ROW)
        assert_same(exported.call(*given), tiled_draws(*given, "xla"))


def test_every_target_has_a_stored_program():
    for target in TARGETS:
        assert f"@{target}" in load(STORED / target).mlir_module()


@needs_cuda_module
def test_a_symbolic_batch_for_three_platforms():
    exported = export(every_function, ("cpu", "cuda", "tpu"))
    check_every_function(jax.export.deserialize(exported.serialize()), 3)


def test_tpu_gets_plain_jax_and_no_sort():
    assert "@jax_sample_" not in export(every_function, ("tpu",), rows=4).mlir_module()
    for top_k in (None, 200, jnp.int32(200)):
        draw = functools.partial(jax_sample.sample, top_k=top_k, top_p=0.9)
        lowered = (
            jax.jit(draw)
            .trace(np.uint32([1, 2]), normal(4, 301))
            .lower(lowering_platforms=("tpu",))
        )
        assert "stablehlo.sort" not in lowered.as_text()


def test_a_symbolic_batch_in_plain_jax():
    check_every_function(export(functools.partial(every_function, implementation="xla"), None), 3)


def test_a_program_for_one_device_takes_sharded_input():
    draw, words, logits = (
        functools.partial(jax_sample.sample, top_p=0.9),
        np.uint32([1, 2]),
        normal(8, 301),
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), ("data",))
    sharded = jax.device_put(logits, NamedSharding(mesh, P("data")))
    assert_same(jax.jit(export(draw, ("cpu",), rows=8).call)(words, sharded), draw(words, logits))


LOAD_AND_RUN = """
import sys, jax, numpy as np
import jax_sample
exported = jax.export.deserialize(bytearray(sys.stdin.buffer.read()))
print(*exported.call(np.uint32([1, 2]), np.sin(np.arange(903, dtype=np.float32)).reshape(3, 301)))
"""


def test_in_another_process():
    draw = functools.partial(jax_sample.sample, top_k=9)
    program = bytes(export(draw, None).serialize())
    output = subprocess.run(
        [sys.executable, "-c", LOAD_AND_RUN], input=program, capture_output=True, check=True
    )
    logits = np.sin(np.arange(903, dtype=np.float32)).reshape(3, 301)
    assert_same(np.int32(output.stdout.split()), draw(np.uint32([1, 2]), logits))


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)
    programs = {
        path: export(function, ("cpu", "cuda"), vocab=LONG_ROW)
        for path, function in {STORED_TILES: tiled_draws, STORED_STEPS: serving_steps}.items()
    }
    programs[STORED_SPECULATION] = export(speculation, ("cpu", "cuda"), vocab=LONG_ROW)
    for dtype in ("bfloat16", "float16"):
        programs[STORED / f"jax_sample_fused_v2_{dtype}"] = jax.export.export(
            jax.jit(half_precision),
            platforms=("cpu", "cuda"),
            disabled_checks=jax_sample.export_checks(),
        )(np.uint32([1, 2]), described_halves(dtype))
    for name, platforms in {"fused": ("cpu", "cuda"), "cub": ("cuda",)}.items():
        first, second = (
            functools.partial(function, implementation=name)
            for function in (every_function, reinforcement_learning)
        )
        programs[STORED / modules.STORED_TARGETS[name]] = export(first, platforms)
        programs[STORED / modules.TARGETS[name]] = export(second, platforms, vocab=LONG_ROW)
    for path, program in programs.items():
        with contextlib.suppress(FileExistsError), path.open("xb") as file:
            file.write(program.serialize())
