"""The examples, run as a user runs them."""

import functools
import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import support

import jax_sample

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"

# transformers' greedy GPT-2 writes this, and then end-of-text as its 11th token.
GREEDY = ("Thanks for reading,", "--temperature", 0, "--tokens", 13)
GREEDY_TEXT = "Thanks for reading, and I hope you enjoy it.\n\nAdvertisements"


@functools.cache
def download(model):
    """The model's folder in the Hub's cache, or None if that needs a network and there is none."""
    pytest.importorskip("safetensors")
    pytest.importorskip("tokenizers", minversion="1.0")
    hub = pytest.importorskip("huggingface_hub")
    names = ("model.safetensors", "tokenizer.json")
    paths = [hub.try_to_load_from_cache(model, name) for name in names]
    if not all(isinstance(path, str) for path in paths):
        try:
            # One short try, because a download retries at length.
            hub.get_session().head(hub.hf_hub_url(model, names[1]), timeout=5)
        except Exception:  # The type depends on the Hub's HTTP library. No status code raises.
            return None
        paths = [hub.hf_hub_download(model, name) for name in names]
    return Path(paths[0]).parent


def require(model):
    return download(model) or pytest.skip(f"no network to download {model}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A local model: distilgpt2's first layer, which compiles quickly and writes nonsense."""
    source, folder = require(DISTILGPT2), tmp_path_factory.mktemp("model")
    safetensors = importlib.import_module("safetensors.numpy")
    tensors = safetensors.load_file(source / "model.safetensors")
    first_layer = {name: x for name, x in tensors.items() if not re.search(r"\.h\.[1-9]", name)}
    safetensors.save_file(first_layer, folder / "model.safetensors")
    (folder / "tokenizer.json").write_bytes((source / "tokenizer.json").read_bytes())
    return folder


@pytest.fixture
def import_example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def run(example, *arguments):
    environment = {name: x for name, x in os.environ.items() if not name.startswith("JAX_")}
    # The models are cached by now, and this process may hold most of a GPU's memory.
    environment |= {"HF_HUB_OFFLINE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, EXAMPLES / f"{example}.py", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def output(example, *arguments):
    result = run(example, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_refused(result, message):
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    assert message in result.stderr.splitlines()[-1]


def test_greedy_generation_is_gpt2s_and_stops_at_end_of_text():
    require(GPT2)
    text, _ = output("generate", *GREEDY, "--continuations", 1).split("\n---\n")
    assert text == GREEDY_TEXT


def test_both_samplers_draw_the_same_continuations_from_a_local_folder(folder):
    settings = ("--temperature", 1.5, "--top-k", 200, "--top-p", 0.9, "--min-p", 0.01)
    printed = output("generate", "Once", "--model", folder, "--tokens", 6, "--seed", 7, *settings)
    *texts, report = printed.split("\n---\n")
    assert len(set(texts)) == 4
    assert all(text.startswith("Once") for text in texts)
    assert re.fullmatch(
        r"jax_sample: \S+ tokens/s on .+\nsort-based: \S+ tokens/s, the same text in 4 of 4\n",
        report,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "the prompt is empty"),
        (["--top-p", -1], "top_p is -1"),
        (["--continuations", 0], "0 is not a whole number above 0"),
        (["--model", "./no/such/folder"], "cannot load ./no/such/folder"),
    ],
)
def test_bad_input_gets_a_short_message(arguments, message):
    assert_refused(run("generate", *arguments), message)


def test_text_must_fit_the_context(folder):
    result = run("generate", "Two words", "--model", folder, "--tokens", 1023)
    assert_refused(result, "2 prompt tokens and 1023 more exceed the context, 1024")


def test_json_fits_the_schema_whatever_the_model_prefers(folder):
    pytest.importorskip("llguidance")
    record = json.loads(output("json_schema", "--model", folder))
    assert list(record) == ["name", "age", "job", "married"]
    assert re.fullmatch("[A-Z][a-z]+ [A-Z][a-z]+", record["name"])
    assert record["age"] in range(18, 100)
    assert record["job"] in ("baker", "doctor", "pilot", "teacher")
    assert isinstance(record["married"], bool)


def speculate(*arguments):
    text, report = output("speculate", *arguments).split("\n---\n")
    accepted, drafted = map(int, re.match(r"accepted (\d+) of (\d+)", report).groups())
    return text, accepted / drafted


def test_greedy_speculation_equals_greedy_generation():
    require(GPT2)
    require(DISTILGPT2)
    text, acceptance = speculate(*GREEDY)
    assert text == GREEDY_TEXT
    assert 0 < acceptance < 1


def test_a_model_accepts_all_of_its_own_drafts(folder):
    """A hole in the draft model's cache would cause rejections."""
    settings = ("--temperature", 3, "--top-k", 20, "--draft-length", 1, "--tokens", 60)
    _, acceptance = speculate("--model", folder, "--draft-model", folder, *settings)
    assert acceptance == 1


def test_grpo_raises_the_reward_and_replays_the_rollouts_log_probabilities(folder):
    pytest.importorskip("optax")
    sizes = ("--steps", 12, "--tokens", 4, "--rollouts", 32, "--learning-rate", 3e-4)
    printed = output("grpo", "--model", folder, "--letter", "T", "--temperature", 1.2, *sizes)
    rewards, mismatches = np.float32(re.findall(r"reward (\S+).*mismatch (\S+)", printed)).T
    assert len(rewards) == 12
    assert rewards[-3:].mean() > rewards[:3].mean() + 0.1
    assert mismatches.max() < 1e-3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rollouts", 3], "it must be a multiple of 2"),
        (["--learning-rate", "nan"], "nan is not a number above 0"),
        (["--letter", "st"], "invalid choice: 'st'"),
    ],
)
def test_grpo_refuses_bad_input(arguments, message):
    pytest.importorskip("optax")
    assert_refused(run("grpo", *arguments), message)


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0}, {"top_p": 0.5}, {"min_p": 0.2}],
    ids=str,
)
def test_the_sort_based_sampler_is_a_fair_baseline(import_example, settings):
    logits = 2 * np.random.default_rng(0).normal(size=(64, 500)).astype(np.float32)
    sort_sample = jax.jit(functools.partial(import_example("generate").sort_sample, **settings))
    expected = jax_sample.sample(support.key(0), logits, **settings)
    got = sort_sample(support.threefry_key(support.key(0)), logits)
    np.testing.assert_array_equal(got, expected)


def test_random_weights_have_the_shapes_of_real_ones(import_example, folder):
    gpt2 = import_example("gpt2")
    real = {name: x.shape for name, x in gpt2.load_weights(str(folder)).items()}
    del real["h.0.attn.bias"]  # A stored causal mask.
    random = jax.eval_shape(functools.partial(gpt2.random_weights, layers=1), jax.random.key(0))
    assert {name: x.shape for name, x in random.items()} == real
