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

ROOT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.usefixtures("_on_the_cpu")


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")  # which chooses the shapes
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def small_source(load, monkeypatch):
    workloads = load("harness.workloads")
    sizes = {"QWEN_VOCAB": 2048, "QWEN_VOCAB_WITHOUT_PADDING": 2000, "SCORED_ROWS": 16}
    sizes |= dict.fromkeys(["LOSS_SHAPE", "CPU_LOSS_SHAPE"], (512, 8, 100))
    for name, size in sizes.items():
        monkeypatch.setattr(workloads, name, size)

    def make(implementation="fused", **only):
        selection = load("harness.selection").Selection([], only)
        models = {"tiny": support.normal(4, 2048)}
        return load("harness.cell").Source(models, selection, implementation)

    return make


@pytest.mark.parametrize("mode", support.MODES)
def test_plain_jax_draws_from_the_same_distribution(load, mode):
    settings, row = support.MODES[mode], np.float32([0, 1, 2, 3, 2.5, -1] + [-60] * 54)
    probabilities = scipy.special.softmax(jax_sample.filter_logits(row, **settings))
    for route in load("peers.plain_jax").routes(settings).values():
        tokens = jax.jit(route)(support.key(0), np.tile(row, (4000, 1)))
        support.assert_distributed(tokens, np.where(probabilities > 1e-9, probabilities, 0))


def test_plain_jax_reports_the_same_log_probabilities(load):
    logits = support.normal(8, 301)
    for settings in load("harness.workloads").ROLLOUTS.values():
        for route in load("peers.plain_jax").rollout_routes(settings).values():
            tokens, logprobs = jax.jit(route)(support.key(0), logits)
            expected = jax_sample.log_prob(logits, tokens, kind="filtered", **settings)
            support.assert_close(logprobs, expected)


def test_both_sides_of_the_sweep_do_the_same_work(load, small_source):
    sweep, key = load("suites.sweep"), jax.random.PRNGKey(0)
    contests = sweep.contests(small_source(), 60)
    given = sweep.operands(key, 16, 60)
    # Under top-k plain JAX draws among the first tokens, with other noise.
    del contests["top_k_p"]
    for name, contenders in contests.items():
        ours, *others = (jax.tree.leaves(jax.jit(f)(key, given)) for f in contenders.values())
        if name == "verify_draft":
            ours[0] = ours[0][np.arange(16), ours[1]]
        for other in others:
            for a, b in zip(ours, other, strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, err_msg=name)


def test_every_contender_gives_the_same_loss_and_gradients(load, small_source):
    found = {}
    for job in load("suites.losses").losses(small_source()):
        if job.labels["by"].startswith(("ours", "jax")):
            result = jax.jit(job.function)(None, job.inputs[0])
            found.setdefault(job.labels["mode"], []).append(jax.tree.leaves(result))
    for mode, (ours, *others) in found.items():
        assert others
        assert len(ours) == (2 if mode == "frozen_head" else 3)
        for other in others:
            for a, b in zip(ours, other, strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5, err_msg=mode)
    assert np.mean(found["half_padding"][0][1].any(-1)) == 0.5


def test_the_trees_are_valid_and_their_walks_are_counted(load, small_source):
    job = next(load("suites.speculation").trees(small_source()))
    keys, inputs = job.arguments()
    walks = [jax.jit(job.function)(key, inputs[at % len(inputs)]) for at, key in enumerate(keys)]
    reached = np.array([(nodes >= 0).sum(-1) for _, _, nodes, _ in walks])
    assert reached.min() >= 1
    assert reached.max() > 2
    assert job.figures(job.lower().compile())["note"] == f"{reached.mean():.2f} nodes reached"


def test_a_tpu_gets_programs_with_no_custom_call_of_ours(load, small_source, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    source = small_source(load("harness.jax_worker").implementation({}), rows=["1", "16"])
    for suite in ("host", "drafts"):
        job = next(load("suites").load(suite)(source))
        traced = jax.jit(job.function).trace(job.arguments()[0][0], job.inputs[0])
        assert "@jax_sample" not in traced.lower(lowering_platforms=("tpu",)).as_text()
        assert job.labels["dtype"] == "bfloat16"


def test_a_tpu_is_held_by_one_process_at_a_time(load, monkeypatch, tmp_path):
    run, waves = load("run"), []
    np.save(tmp_path / "tiny.npy", support.normal(4, 301))
    monkeypatch.setattr(run, "probe", lambda: {"platform": "tpu"})
    monkeypatch.setattr(run.processes, "run_wave", lambda wave, *_, **__: waves.append(wave))
    options = ["--suites", "all", "--processes", "8", "--logits", str(tmp_path)]
    run.time_all(run.command_line().parse_args(options), tmp_path / "run.jsonl")
    assert [(task.suite, task.by) for (task,) in waves] == [(x, "ours") for x in run.SUITES]


def test_a_run_holds_the_selected_jobs_of_each_copy(tmp_path):
    np.save(tmp_path / "tiny.npy", support.normal(4, 301))
    # This copy fails on "cdf", so its records cannot be the checkout's.
    (tmp_path / "old" / "jax_sample").mkdir(parents=True)
    (tmp_path / "old" / "jax_sample" / "__init__.py").write_text(
        "def sample(key, logits, implementation): return logits.argmax(-1)"
    )
    command = [sys.executable, ROOT / "benchmarks" / "run.py", "--logits", tmp_path]
    command += ["--output", tmp_path / "run", "--baseline", tmp_path / "old"]
    command += ["--only", "rows=1", "mode=plain,read", "--without", "jax/unfiltered"]
    environment = {n: x for n, x in os.environ.items() if not n.startswith("JAX_")}
    environment["JAX_PLATFORMS"] = "cpu"
    subprocess.run(command, env=environment, cwd=ROOT, check=True)
    _, *records = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())
    timed = [x["by"] for x in records if x.get("microseconds", 0) > 0]
    assert timed == ["ours", "ours+cdf", "floor", "jax/by_running_sum", "baseline"]
    assert [x["by"] for x in records if "error" in x] == ["baseline+cdf"]
    assert "## Beside the baseline" in (tmp_path / "run.md").read_text()
    assert (tmp_path / "run.png").exists()


@pytest.mark.parametrize(("calls", "repeats"), [(1, 1), (1, 2), (4, 1), (4, 8)])
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_time_is_divided_by_the_calls_that_were_made(load, monkeypatch, platform, calls, repeats):
    timing, made = load("harness.timing"), []

    def counted(x):
        made.append(x)
        return x

    def one_run_of_a_second(run, wait, warm):
        wait(run())
        return 1

    monkeypatch.setattr(timing, "on_cpu", lambda: platform == "cpu")
    monkeypatch.setattr(timing, "median_seconds", one_run_of_a_second)
    job = timing.Job(
        {},
        lambda _, x: jax.experimental.io_callback(counted, x, x),
        [np.float32(1)],
        calls,
        repeats,
    )
    assert job.figures(job.lower().compile())["microseconds"] == 1e6 / len(made)


def test_a_job_that_fails_leaves_the_others(load):
    job, inputs = load("harness.timing").Job, [np.zeros(3, np.float32)]

    def jobs():
        yield job({"by": "first"}, lambda _, x: x.reshape(2), inputs, calls=2)
        yield job({"by": "second"}, lambda _, x: (x, -x), inputs, calls=2)
        raise MemoryError

    prepared = load("harness.jax_worker").compile_all(jobs(), "the rest", math.inf)
    failed = {labels["by"]: "error" in measure() for labels, measure in prepared}
    assert failed == {"first": True, "second": False, "the rest": True}


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("say(READY); input(); say(RECORD)", ["microseconds"]),
        ("say(READY); input(); say(RECORD); raise SystemExit(3)", ["microseconds", "error"]),
        ("say(READY); input(); say(RECORD); time.sleep(99)", ["microseconds", "error"]),
        ("raise SystemExit(3)", ["error"]),
        ("time.sleep(99)", ["error"]),
    ],
    ids=["works", "dies in timing", "hangs in timing", "dies in compiling", "hangs in compiling"],
)
def test_a_process_that_fails_loses_only_its_own_times(load, monkeypatch, program, expected):
    processes, records = load("harness.processes"), []
    lines = processes.READY, processes.RECORD + json.dumps({"microseconds": 1})
    start = f"import time; say = lambda text: print(text, flush=True); READY, RECORD = {lines}"
    programs = {"first": program, "second": "say(READY); input(); say(RECORD)"}
    monkeypatch.setattr(
        processes, "command", lambda task: [sys.executable, "-c", f"{start}\n{programs[task.by]}"]
    )
    selection = load("harness.selection").Selection([], {})
    seconds = {"first": 60 if "READY" in program else 0, "second": 60}
    tasks = [processes.Task("grid", by, "", selection, seconds[by]) for by in programs]
    processes.run_wave(tasks, records.append, seconds_a_job=1)
    assert [list(record)[-1] for record in records] == [*expected, "microseconds"]


def save(path, suite, times, device="H100"):
    cell = {"suite": suite, "model": "gpt2", "dtype": "float32"}
    lines = [{"platform": "gpu", "device": device, "jax": "0.11.2"}]
    for (mode, rows, by), time in times.items():
        lines.append(cell | {"mode": mode, "rows": rows, "by": by, "microseconds": time})
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def page(load, *paths):
    load("report.page").write(load("harness.results").read(paths), paths[0])
    return paths[0].with_suffix(".md").read_text()


def test_a_lead_is_over_the_fastest_route_of_the_fastest_peer(load, tmp_path):
    ours = save(tmp_path / "a", "grid", {("top_p", 1, "ours"): 9.0, ("top_p", 16, "ours"): 4.0})
    times = {(1, "jax/a"): 16.0, (1, "jax/b"): 20.0, (1, "ours"): 2.0}
    times |= {(16, "jax/a"): 3.0, (16, "vllm/0.35"): 2.0, (16, "vllm/0.36"): 9.0}
    times = {("top_p", *job): time for job, time in times.items()} | {("read", 16, "floor"): 2.5}
    text = page(load, ours, save(tmp_path / "b", "grid", times))
    assert "| `top_p` | 2.00 | 0.50 | 8.00 | 1 of 2 |" in text
    assert "| 16 | top_p | 2.5 | 4.0 | 2.0 | 3.0 | - | 0.50 | vLLM 0.35 |" in text
    assert "| `top_p`, lead in each cell | 8.00 / 0.50 | at least 1.5 | **no** |" in text
    assert "dropped?\n\n- `grid`: `top_p`, gpt2, float32, 16, by vLLM\n\n" in text


def test_the_comparison_names_the_worst_cells(load, tmp_path):
    pairs = {1: (3.0, 2.4), 16: (110.0, 88.0), 128: (10.0, 20.0), 1024: (16.0, 12.5)}
    times = {
        ("serve", rows, by): time
        for rows, pair in pairs.items()
        for by, time in zip(("ours", "baseline"), pair, strict=True)
    }
    text = page(load, save(tmp_path / "a", "steps", times))
    assert "| `steps` | 4 | 1.000 | 3 | 2 |" in text
    assert "| `serve`, gpt2, float32, 16 | 110 | 88.0 | +25.0% | +22.0 |" in text
    assert "float32, 128 |" not in text


def test_runs_on_different_cards_are_not_mixed(load, tmp_path):
    paths = [save(tmp_path / card, "grid", {}, card) for card in ("H100", "H200")]
    with pytest.raises(ValueError, match="Their times do not compare"):
        page(load, *paths)
