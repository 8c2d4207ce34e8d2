"""The benchmarks time what they claim to, and their report says what was measured."""

import importlib
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special
import support

import jax_sample

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def run(program, *arguments):
    environment = {n: x for n, x in os.environ.items() if not n.startswith("JAX_")}
    command = [sys.executable, BENCHMARKS / f"{program}.py", *map(str, arguments)]
    return subprocess.run(
        command, env=environment | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True
    )


@pytest.mark.parametrize("mode", support.MODES)
def test_plain_jax_draws_from_the_same_distribution(load, mode):
    settings, row = support.MODES[mode], np.float32([0, 1, 2, 3, 2.5, -1] + [-60] * 54)
    probabilities = scipy.special.softmax(jax_sample.filter_logits(row, **settings))
    for route in load("plain_jax").routes(settings).values():
        tokens = jax.jit(route)(support.key(0), np.tile(row, (4000, 1)))
        support.assert_distributed(tokens, np.where(probabilities > 1e-9, probabilities, 0))


def test_plain_jax_reports_the_same_log_probabilities(load):
    plain_jax, logits = load("plain_jax"), support.normal(8, 301)
    for settings in load("workloads").ROLLOUTS.values():
        for route in plain_jax.rollout_routes(settings).values():
            tokens, logprobs = jax.jit(route)(support.key(0), logits)
            expected = jax_sample.log_prob(logits, tokens, kind="filtered", **settings)
            support.assert_close(logprobs, expected)
    logprobs, entropy = jax.jit(plain_jax.score_in_slices)(logits, np.eye(301, dtype="f"), tokens)
    support.assert_close(logprobs, jax_sample.log_prob(logits, tokens, kind="raw"))
    support.assert_close(entropy, scipy.special.entr(scipy.special.softmax(logits, -1)).sum(-1))


def test_a_run_holds_the_jobs_that_were_selected(tmp_path):
    pytest.importorskip("matplotlib")
    np.save(tmp_path / "tiny.npy", support.normal(4, 301))
    options = ["--only", "rows=1", "mode=min_p,read", "--without", "xla", "jax/by_mask"]
    result = run("run", "--logits", tmp_path, "--output", tmp_path / "run.json", *options)
    assert result.returncode == 0, result.stderr
    records = json.loads((tmp_path / "run.json").read_text())["suites"]["grid"]
    assert [record["by"] for record in records] == ["fused", "jax/by_mask_and_running_sum", "floor"]
    assert all(record["microseconds"] > 0 for record in records)
    assert "## cpu.leads" in result.stdout
    assert (tmp_path / "run.png").exists()


@pytest.mark.parametrize(("calls", "repeats"), [(1, 1), (1, 2), (4, 1), (4, 8)])
def test_a_job_makes_as_many_calls_as_its_time_is_divided_by(load, calls, repeats):
    made = []

    def counted(x):
        made.append(x)
        return x

    job = load("timing").Job(
        {}, lambda _, x: jax.pure_callback(counted, x, x), [np.float32(1)], calls, repeats
    )
    jax.block_until_ready(job.lower().compile()(*job.arguments()))
    assert len(made) == job.calls * job.repeats


def test_a_job_that_fails_leaves_the_others(load, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))  # which run.py changes
    job, inputs, records = load("timing").Job, [np.zeros(3, np.float32)], []

    def jobs():
        yield job({"by": "first"}, lambda _, x: x.reshape(2), inputs, calls=2)
        yield job({"by": "second"}, lambda _, x: (x, -x), inputs, calls=2)
        raise MemoryError

    def add(_, record):
        records.append(record)

    load("run").time_all(load("run").compile_all({"suite": jobs()}, add, math.inf), add)
    failed = {record["by"]: "error" in record for record in records}
    assert failed == {"first": True, "second": False, "the rest of the suite": True}


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("print(READY); input(); print(RECORD)", ["microseconds"]),
        ("print(READY); input(); print(RECORD); raise SystemExit(3)", ["microseconds", "error"]),
        ("raise SystemExit(3)", ["error"]),
        ("input()", ["error"]),
    ],
    ids=["works", "dies while timing", "dies while compiling", "hangs"],
)
def test_a_peer_that_fails_loses_only_its_own_times(load, monkeypatch, tmp_path, program, expected):
    peers, records = load("peers"), []
    record = json.dumps({"record": {"microseconds": 1.0}})
    (tmp_path / "peer.py").write_text(f"READY, RECORD = {peers.READY!r}, {record!r}\n{program}")
    monkeypatch.setattr(peers, "PROGRAM", tmp_path / "peer.py")
    peer = peers.Peer(tmp_path, "grid", "vllm", load("selection").Selection([], {}))
    peer.wait_until_compiled(0.1 if program == "input()" else 60)
    peer.measure(lambda _, record: records.append(record))
    assert [list(record)[-1] for record in records] == expected


def test_both_sides_of_the_sweep_do_the_same_work(load):
    sweep, key = load("sweep_suites"), jax.random.PRNGKey(0)
    contests = sweep.contests(60)
    names = frozenset(name for contest in contests.values() for name in contest.operands)
    arrays = sweep.operands(key, 16, 60, names)
    # Under top-k plain JAX draws among the first tokens, with other noise.
    del contests["top_k_p"]
    for name, contest in contests.items():
        given = [arrays[operand] for operand in contest.operands]
        ours = jax.tree.leaves(jax.jit(contest.ours)(key, *given))
        if name == "verify_draft":
            ours[0] = ours[0][np.arange(16), ours[1]]
        for route in contest.plain.values():
            for a, b in zip(ours, jax.tree.leaves(jax.jit(route)(key, *given)), strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, err_msg=name)


def test_the_sweep_names_the_cells_that_lose(tmp_path):
    pytest.importorskip("matplotlib")
    times = {(2, "fused"): 6.0, (2, "jax/a"): 9.0, (2, "jax/b"): 3.0}
    times |= {(16, "fused"): 2.4, (16, "jax/a"): 2.0, (256, "fused"): 1.0}
    sweep = [
        {"mode": "plain", "rows": 1, "vocab": vocab, "by": by, "microseconds": time}
        for (vocab, by), time in times.items()
    ]
    results = {"platform": "gpu", "device": "H100", "jax": "0.11.2", "suites": {"sweep": sweep}}
    (tmp_path / "run.json").write_text(json.dumps(results))
    text = run("report", tmp_path / "run.json", "--heat-map", tmp_path / "sweep.png").stdout
    assert "| `plain` | 1.55 | 1.20 | 2.00 | 1 x 2 | 1 of 2 |" in text
    assert text.endswith("| --- |\n| `plain` | 1 | 2 | 6.0 | 3.0 | 2.00 |\n\n")
    assert (tmp_path / "sweep.png").exists()


def save_grid(path, times, device="H100"):
    cell = {"model": "gpt2", "dtype": "float32", "mode": "plain"}
    grid = [cell | {"rows": rows, "by": by, "microseconds": x} for (rows, by), x in times.items()]
    results = {"platform": "gpu", "device": device, "jax": "0.11.2", "suites": {"grid": grid}}
    path.write_text(json.dumps(results))
    return path


def test_a_page_gets_the_tables_of_several_runs(tmp_path):
    ours = save_grid(tmp_path / "a.json", {(1, "fused"): 9.0, (16, "fused"): 4.0})
    peers = {(1, "jax/a"): 16.0, (1, "jax/b"): 20.0, (16, "jax/a"): 3.0, (16, "vllm/x"): 2.0}
    later = save_grid(tmp_path / "b.json", peers | {(1, "fused"): 2.0})
    page = tmp_path / "page.md"
    block = "<!-- table {0} -->\nold {0}\n<!-- end -->\n"
    page.write_text(
        "Prose.\n" + "".join(map(block.format, ["gpu.leads", "cpu.grid", "gpu.losses"]))
    )

    assert "left as they were: cpu.grid\n" in run("report", ours, later, "--page", page).stdout
    text = page.read_text()
    assert text.startswith("Prose.\n")
    assert block.format("cpu.grid") in text
    assert "old gpu" not in text
    assert "| plain | 2.00 | 0.50 | 8.00 | 1 of 2 |" in text
    assert "| gpt2 | float32 | 16 | plain | 4.0 | vLLM | 2.0 | 2.00 |" in text


def test_runs_on_different_cards_are_not_mixed(tmp_path):
    paths = [save_grid(tmp_path / card, {(1, "fused"): 1.0}, card) for card in ("H100", "H200")]
    assert "Their times do not compare" in run("report", *paths).stderr
