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

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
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
    names = ("model.safetensors", "tokenizer.json", "generation_config.json")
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


def output(example, *arguments):
    environment = {name: x for name, x in os.environ.items() if not name.startswith("JAX_")}
    # The models are cached by now, and this process may hold most of a GPU's memory.
    environment |= {"HF_HUB_OFFLINE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, EXAMPLES / f"{example}.py", *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def refusal(import_example, monkeypatch, capsys):
    """A failing example's last line. It runs in this process, which has already imported JAX."""

    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:  # Any other error would print a traceback.
            import_example(example).main()
        assert stopped.value.code
        is_argparses = isinstance(stopped.value.code, int)
        return (capsys.readouterr().err if is_argparses else stopped.value.code).splitlines()[-1]

    return run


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


@pytest.fixture
def configured(folder, tmp_path):
    """The local model, with this text as its generation_config.json."""

    def make(text):
        for file in folder.iterdir():
            (tmp_path / file.name).symlink_to(file)
        (tmp_path / "generation_config.json").write_text(text)
        return tmp_path

    return make


def test_generation_follows_the_models_config_and_a_flag_overrides_it(configured):
    config = {
        "do_sample": True,
        "top_k": 1.0,
        "top_p": None,
        "temperature": 1e6,
        "no_repeat_ngram_size": 1,
        "sequence_bias": [[[64], 3000], [[65], 2000], [[66], 1000], [[67], 500]],  # a, b, c and d.
    }
    arguments = ("b", "--model", configured(json.dumps(config)), "--tokens", 3, "--top-k", 2)
    *texts, _ = output("generate", *arguments, "--continuations", 8).split("\n---\n")
    # The two likeliest unused tokens are about as likely, and the prompt has used b.
    assert {text[:3] for text in texts} == {"bac", "bad", "bca", "bcd"}


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        ({"eos_token_id": 1}, (0.8, 0, 0.95)),
        ({"top_k": 5}, (0.8, 5, 0.95)),
        ({"do_sample": True, "temperature": 0.6}, (0.6, 50, 1)),
        ({"do_sample": False, "temperature": 0.6}, (0, 50, 1)),
    ],
    ids=str,
)
def test_a_config_that_says_whether_to_sample_replaces_every_default(
    import_example, config, wanted
):
    generate = import_example("generate")
    parser = generate.command_line(None, "", 1)
    parser.set_defaults(**generate.flag_defaults(config))
    args = parser.parse_args([])
    assert (args.temperature, args.top_k, args.top_p) == wanted


@pytest.mark.parametrize(
    ("text", "message"), [('{"num_beams": 4}', "num_beams is 4"), ("[]", "not a JSON object")]
)
def test_a_config_that_cannot_be_followed_is_refused(refusal, configured, text, message):
    assert message in refusal("generate", "--model", configured(text))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "the prompt is empty"),
        (["--top-p", -1], "top_p is -1"),
        (["--continuations", 0], "0 is not a whole number above 0"),
        (["--model", "./no/such/folder"], "cannot load ./no/such/folder"),
    ],
)
def test_bad_input_gets_a_short_message(refusal, arguments, message):
    assert message in refusal("generate", *arguments)


def test_text_must_fit_the_context(refusal, folder):
    message = refusal("generate", "Two words", "--model", folder, "--tokens", 1023)
    assert "2 prompt tokens and 1023 more exceed the context, 1024" in message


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
    assert "text equals plain decoding's" in report
    return text, [*map(float, re.findall(r"by (?:token|block|tree): (\S+)", report))]


def test_greedy_speculation_equals_greedy_generation(folder):
    require(GPT2)
    text, accepted = speculate(*GREEDY, "--draft-model", folder, "--draft-length", 2)
    assert text == GREEDY_TEXT
    assert accepted[0] == accepted[1] == accepted[2] < 2


def test_a_model_accepts_all_of_its_own_drafts(folder):
    """A hole in the draft model's cache would cause rejections."""
    settings = ("--temperature", 3, "--top-k", 20, "--draft-length", 2, "--tokens", 30)
    assert speculate("--model", folder, "--draft-model", folder, *settings)[1] == [2, 2, 2]


def serve(*arguments):
    responses = map(json.loads, output("serve", *arguments).splitlines())
    return {response["id"]: response for response in responses}


def test_serving_obeys_each_field_of_the_sample_requests():
    require(GPT2)
    responses = serve()
    text = {name: response["text"] for name, response in responses.items()}
    assert len(text) == 7
    assert GREEDY[0] + text["greedy"] == GREEDY_TEXT
    assert text["goes on"].startswith(text["greedy"] + "\n")
    assert [responses[x]["finish_reason"] for x in ("greedy", "goes on")] == ["stop", "length"]
    assert text["repeats"].count("cats") == 6
    assert text["penalised"].count("cats") == 0
    assert responses["one sentence"]["finish_reason"] == "stop"
    assert not {".", "\n"} & set(text["one sentence"])
    # The bias decides the token, and leaves the log-probabilities as transformers gives them.
    (entry,) = responses["yes or no"]["logprobs"]
    assert [x["token"] for x in entry["top_logprobs"]] == [" Yes", " No"]
    assert (entry["token"], entry["logprob"]) == (" No", pytest.approx(-2.1554, abs=1e-3))


def test_a_request_gets_the_same_response_alone_and_in_any_batch(import_example, folder):
    server = import_example("serve")
    weights, tokenizer = import_example("generate").load_model(str(folder))
    common = {"prompt": "Once upon a", "max_tokens": 6, "logprobs": 1, "logit_bias": {"11": 1}}
    own = [
        {"seed": 0, "top_p": 0.95, "temperature": 2},
        {"seed": 2**32, "top_p": 0.95, "temperature": 2},
        {"seed": -1, "prompt": "A", "top_k": 50, "frequency_penalty": 2, "max_tokens": 9},
        {"seed": 3, "logit_bias": {"50256": 100}, "min_tokens": 2},
        {"seed": 4, "logit_bias": {"1400": 100}, "min_tokens": 2, "stop": "o N", "min_p": 0.1},
    ]
    requests = [server.Request(id=number, **common | fields) for number, fields in enumerate(own)]

    def responses(requests):
        sequences = [server.Sequence(r, tokenizer.encode(r.prompt).ids) for r in requests]
        return {r["id"]: r for r in server.serve(weights, tokenizer, sequences, 3, 16)}

    together = responses(requests)
    with jax.no_tracing():  # The one compiled step serves them all.
        assert responses(requests[::-1]) == together
        for request in requests:
            assert responses([request]) == {request.id: together[request.id]}
    assert together[0]["text"] != together[1]["text"]
    assert (len(together[3]["logprobs"]), together[3]["finish_reason"]) == (2, "stop")
    assert together[4]["text"] == " No N"


def test_min_tokens_gives_way_to_a_grammar_that_allows_only_the_end(import_example):
    server, end = import_example("serve"), 50256
    request = server.Request(prompt="a", min_tokens=3, repetition_penalty=100)
    row = server.row_of(server.Sequence(request, [end]), context=4, bias_length=1)
    penalties = jax_sample.Penalties(row["output"], row["prompt"], **row["penalties"])
    logits = np.float32([[0] * end + [1e4]] * 2)
    grammars = np.arange(end + 1) >= np.array([[end], [end - 1]])
    edited = jax_sample.Logits(logits, bias=row["bias"], penalties=penalties)
    assert jax_sample.sample(support.key(0), edited, bitmask=grammars).tolist() == [end, end - 1]


FIRST = {"id": "a", "prompt": "Caf\xe9", "seed": 1, "max_tokens": 5, "logprobs": 2, "stop": ["."]}
SECOND = {"id": "b", "prompt": "[1], {2}", "seed": 2, "logit_bias": {"7": -100}}
CHAT_STYLE = {"max_completion_tokens": 5.0, "max_tokens": None, "logprobs": True, "top_logprobs": 2}
DEFAULTS = {
    "model": "gpt2",
    "n": 1,
    "echo": False,
    "stream": True,
    "top_p": None,
    "logprobs": False,
}


def lines(*requests, end="\n", **options):
    return "".join(json.dumps(x, ensure_ascii=False, **options) + end for x in requests)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + lines(FIRST, SECOND, end="\r\n\r\n"),
        lines(*({"custom_id": x["id"], "body": x | {"id": 0}} for x in (FIRST, SECOND))),
        lines(FIRST | CHAT_STYLE | {"stop": ".", "seed": "1"}, SECOND | DEFAULTS).strip(),
    ],
    ids=["windows", "batch api", "other spellings"],
)
def test_request_files_as_people_write_them(import_example, tmp_path, text):
    (tmp_path / "requests").write_bytes(text.encode())
    requests = import_example("request_file").read(tmp_path / "requests")
    assert [request.model_dump(exclude_defaults=True) for request in requests] == [
        FIRST,
        SECOND | {"logit_bias": {7: -100.0}},
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": None}, "prompt: Field required"),
        ({"prompt": ["a", "b"]}, "prompt: .* valid string"),
        ({"prompt": "\ud800"}, "Invalid JSON: .* at column"),
        ({"messages": []}, "messages: .* not permitted"),
        ({"temprature": 1}, "temprature: .* not permitted"),
        ({"temperature": "warm"}, "temperature: .* valid number"),
        ({"top_k": True}, "top_k must not be true or false"),
        ({"top_p": 95}, "top_p: .* less than or equal to 1"),
        ({"top_p": float("nan")}, "top_p: .* finite"),
        ({"max_tokens": float("inf")}, "max_tokens: .* finite"),
        ({"seed": 1.5}, "seed: .* valid integer"),
        ({"stop": [".", ""]}, "stop.1: .* at least 1 character"),
        ({"min_tokens": 20}, "min_tokens must be at most max_tokens, 16"),
        ({"logit_bias": {"cat": 1}}, "logit_bias.cat.* valid integer"),
        ({"logit_bias": {"50257": 1}}, "logit_bias.50257.* 50256"),
        ({"top_logprobs": 2}, 'top_logprobs needs "logprobs": true'),
        ({"n": 2}, "n: Input should be 1"),
    ],
)
def test_a_bad_request_is_named_with_its_line(import_example, tmp_path, fields, message):
    (tmp_path / "requests").write_text(f"{json.dumps(SECOND)}\n\n{json.dumps(SECOND | fields)}")
    with pytest.raises(ValueError, match=f"line 3: {message}"):
        import_example("request_file").read(tmp_path / "requests")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", "it holds no request"),
        (b"\n{'prompt': 'a'}", "line 2: .* JSON Lines"),
        (b'[{"prompt": "a"},', "line 1: .* JSON Lines"),
        (b'{"prompt": "a"}\n{"prompt": "b", "max_tokens": 1', "line 2: .* JSON Lines"),
        (lines([FIRST, SECOND]).encode(), "line 1: .* JSON Lines"),
        (lines(FIRST, indent=2).encode(), "line 1: .* one whole object on each line"),
        (lines(FIRST).encode("utf-16"), "line 1: .* UTF-8"),
        (
            b'{"prompt": "a", "max_tokens": 128}',
            "line 1: 1 prompt tokens and max_tokens 128 exceed",
        ),
    ],
    ids=["empty", "Python", "cut array", "cut line", "array", "indented", "utf-16", "too long"],
)
def test_serve_refuses_a_bad_file(refusal, folder, tmp_path, data, message):
    (tmp_path / "requests").write_bytes(data)
    assert re.search(message, refusal("serve", tmp_path / "requests", "--model", folder))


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
def test_grpo_refuses_bad_input(refusal, arguments, message):
    pytest.importorskip("optax")
    assert message in refusal("grpo", *arguments)


def narrow_model(seed, width=64):
    """The weights of an untrained GPT-2 of one layer."""
    layer = {"ln_1": (width,), "attn.c_attn": (3 * width, width), "attn.c_proj": (width, width)}
    layer |= {"ln_2": (width,), "mlp.c_fc": (4 * width, width), "mlp.c_proj": (width, 4 * width)}
    modules = {"ln_f": (width,)} | {f"h.0.{name}": shape for name, shape in layer.items()}
    shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {name: support.normal(*shape, seed=seed, scale=0.4) for name, shape in shapes.items()}


def test_distillation_lowers_the_kl(folder, tmp_path):
    pytest.importorskip("optax")
    student = narrow_model(seed=0)
    stored = {name: x.T.copy() if ".c_" in name else x for name, x in student.items()}
    importlib.import_module("safetensors.numpy").save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "tokenizer.json").symlink_to(folder / "tokenizer.json")
    sizes = ("--steps", 8, "--tokens", 2, "--texts", 4, "--learning-rate", 0.1)
    printed = output("distil", "--teacher", folder, "--model", tmp_path, *sizes)
    kl = np.float32(re.findall(r"KL (\S+)", printed))
    assert len(kl) == 8
    assert 0 < kl[-1] < kl[0] / 2


def test_distillation_takes_the_teachers_kl_up_to_the_end_of_the_text(import_example):
    pytest.importorskip("optax")
    gpt2, text = import_example("gpt2"), np.int32([5, 6, 7, 50256, 8])
    models = [narrow_model(seed) for seed in (0, 1)]

    @jax.jit
    def logprobs(weights):
        return jax.nn.log_softmax(gpt2.forward(weights, gpt2.empty_cache(weights, 5), text, 0)[0])

    p, q = (np.float64(logprobs(weights))[1:3] for weights in models)
    got = jax.jit(import_example("distil").mean_kl)(*models, text[:2], text[None, 2:])
    np.testing.assert_allclose(got, (np.exp(p) * (p - q)).sum(-1).mean(), rtol=1e-3)


def test_distillation_refuses_models_whose_tokens_differ(refusal, folder, tmp_path):
    pytest.importorskip("optax")
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "different vocabularies" in refusal("distil", "--teacher", folder, "--model", tmp_path)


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
