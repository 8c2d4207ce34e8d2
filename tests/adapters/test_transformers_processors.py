"""The filters, `Sampler` and the docs' recipes, against Hugging Face transformers' own code."""

import functools

import generation_configs
import numpy as np
import pytest
import support
from support import pages

import jax_sample
from jax_sample.adapters.transformers import Sampler

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOLERANCE = 1e-5


@pytest.fixture(params=["peaked", "flat", "tied", "gpt2", "smollm2", "xlm-roberta"])
def logits(request):
    noise = np.random.default_rng(0).normal(size=(16, 5003)).astype(np.float32)
    synthetic = {"peaked": 4 * noise, "flat": noise / 2, "tied": np.round(4 * noise) / 2}
    if request.param in synthetic:
        return synthetic[request.param]
    return support.real_logits(request.param)


def their_scores(logits, temperature=1.0, top_k=None, top_p=None, min_p=None, slack=0.0):
    """The processors in `generate`'s order. A positive `slack` moves the cuts outward."""
    processors = transformers.LogitsProcessorList()
    processors.append(transformers.TemperatureLogitsWarper(temperature))
    if top_k is not None:
        processors.append(transformers.TopKLogitsWarper(top_k))
    if top_p is not None:
        processors.append(transformers.TopPLogitsWarper(top_p + slack))
    if min_p is not None:
        processors.append(transformers.MinPLogitsWarper(min_p * float(np.exp(-slack))))
    return processors(None, torch.tensor(logits)).numpy()


def ranked(scores):
    return np.sort(scores[np.isfinite(scores)])[::-1]


@pytest.mark.parametrize("temperature", [0.3, 0.7, 2.0])
def test_temperature(logits, temperature, implementation):
    ours = jax_sample.filter_logits(logits, temperature=temperature, implementation=implementation)
    theirs = their_scores(logits, temperature)
    # They divide before they subtract the maximum, and so round at the size of the quotient.
    rounding = 2 * np.spacing(np.abs(theirs).max())
    np.testing.assert_allclose(ours, theirs - theirs.max(-1, keepdims=True), 1e-6, rounding)


@pytest.mark.parametrize("top_k", [1, 50, 2000])
def test_top_k_differs_only_by_ties_with_the_last_token(logits, top_k, implementation):
    ours = np.isfinite(jax_sample.filter_logits(logits, top_k=top_k, implementation=implementation))
    theirs = np.isfinite(their_scores(logits, top_k=top_k))
    last = np.where(ours, logits, np.inf).min(-1, keepdims=True)
    np.testing.assert_array_equal(ours.sum(-1), top_k)
    np.testing.assert_array_equal(ours | (logits == last), theirs)


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.1},
        {"top_p": 0.9},
        {"top_p": 0.99},
        {"min_p": 0.1},
        {"min_p": 0.001},
        {"temperature": 0.7, "top_p": 0.95},
        {"temperature": 1.5, "min_p": 0.05},
        {"top_k": 50, "top_p": 0.9},
        {"top_k": 40, "min_p": 0.05},
        {"top_p": 0.8, "min_p": 0.02},
        {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.01},
        {"temperature": 1.3, "top_k": 2000, "top_p": 0.7, "min_p": 0.003},
    ],
    ids=lambda settings: ",".join(f"{name}={value}" for name, value in settings.items()),
)
def test_kept_sets(logits, settings, implementation):
    temperature = settings.get("temperature", 1.0)
    our_settings = dict(settings)
    if "top_k" in settings:
        # Their top-k keeps every tie with the last token, whose weight then counts for top-p.
        after_top_k = their_scores(logits, temperature, settings["top_k"])
        our_settings["top_k"] = np.isfinite(after_top_k).sum(-1)
    filtered = jax_sample.filter_logits(logits, **our_settings, implementation=implementation)
    ours = np.where(np.isfinite(filtered), their_scores(logits, temperature), -np.inf)
    narrow, wide = (their_scores(logits, **settings, slack=s) for s in (-TOLERANCE, TOLERANCE))

    # Scores are compared, not indices, so a tied token may stand in for another.
    for row in zip(narrow, ours, wide, strict=True):
        fewest, kept, most = map(ranked, row)
        assert len(fewest) <= len(kept) <= len(most)
        np.testing.assert_array_equal(kept, most[: len(kept)])


@pytest.mark.parametrize("repetition", [0.8, 1.3])
def test_repetition_penalty(logits, repetition):
    rng = np.random.default_rng(1)
    prompt, output = rng.integers(logits.shape[-1], size=(2, len(logits), 300))
    output[:, :100] = output[:, 100:200]  # A repeat is penalized once, like a token in both.
    output[:, -50:] = prompt[:, :50]

    def counts(tokens):
        return np.stack([np.bincount(row, minlength=logits.shape[-1]) for row in tokens])

    ours = jax_sample.apply_penalties(
        logits, counts(output), counts(prompt) > 0, repetition=repetition
    )
    theirs = transformers.RepetitionPenaltyLogitsProcessor(repetition)(
        torch.tensor(np.hstack([prompt, output])), torch.tensor(logits)
    )
    np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-6)


@pytest.mark.parametrize("repetition", [0.8, 1.3])
def test_a_bias_and_then_penalties_in_logits(logits, repetition, implementation):
    """transformers has no presence or frequency penalty; test_edits.py covers those."""
    rng = np.random.default_rng(2)
    prompt, output = rng.integers(logits.shape[-1], size=(2, len(logits), 300))
    output[:, :100] = output[:, 100:200]
    # Biased tokens are also in the history, where the order matters, and some change their sign.
    biased = np.unique([*prompt[:, 0], *output[:, 0], *logits.argmax(-1)])
    values = np.float32(np.abs(logits).mean() * rng.normal(0, 2, len(biased)))
    banned = [int(biased[0]), int(output[0, 1])]

    processors = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor(
                {(int(token),): float(x) for token, x in zip(biased, values, strict=True)}
            ),
            transformers.RepetitionPenaltyLogitsProcessor(repetition),
            transformers.SuppressTokensLogitsProcessor(banned),
        ]
    )
    theirs = processors(torch.tensor(np.hstack([prompt, output])), torch.tensor(logits)).numpy()
    edited = jax_sample.Logits(
        logits,
        bias=(np.append(biased, banned), np.append(values, np.float32([-np.inf] * 2))),
        penalties=jax_sample.Penalties(output, prompt, repetition=repetition),
    )
    np.testing.assert_allclose(edited.array(), theirs, rtol=1e-6)

    # A kernel makes the edits itself, and never calls `array`.
    scores = jax_sample.score(
        edited, output, kind="tempered", top_n=50, implementation=implementation
    )
    expected = torch.tensor(theirs).double().log_softmax(-1).numpy()
    close = functools.partial(np.testing.assert_allclose, rtol=TOLERANCE, atol=5 * TOLERANCE)
    close(scores.logprob, np.take_along_axis(expected, output, -1))
    close(
        np.take_along_axis(expected, np.asarray(scores.top_tokens), -1), -np.sort(-expected)[:, :50]
    )


def run_generate(logits, prompt, fields, **overrides):
    """`generate` itself, on a model that gives these logits at every step."""
    sizes = transformers.GPT2Config(vocab_size=logits.shape[-1], n_embd=2, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(sizes).eval()
    model.lm_head.register_forward_hook(lambda *_: torch.tensor(logits)[:, None])
    model.generation_config = transformers.GenerationConfig(pad_token_id=0, **fields)
    torch.manual_seed(0)
    inputs = torch.tensor(prompt)
    return model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        # This comes before the filters. Over 250,002 tokens, torch's float32 softmax is 8e-5 off.
        logits_processor=[lambda _, scores: scores.double()],
        max_new_tokens=4,
        output_scores=True,
        return_dict_in_generate=True,
        **overrides,
    )


def assert_follows_generate(sampler, logits, prompt, generated):
    output = np.full((len(logits), 6), -1)
    assert len(generated.scores) > 1
    for step, scores in enumerate(generated.scores):
        ours = sampler.filter_logits(logits, prompt, output)
        generation_configs.assert_same_distribution(ours, scores.numpy())
        output[:, step] = generated.sequences[:, prompt.shape[-1] + step]


def likely_text(logits):
    """Each row's first and second token, and a prompt of them that ends in several ways."""
    first, second = np.argsort(-logits)[:, :2].T
    is_first = np.random.default_rng(3).random((len(logits), 6)) < 0.7
    return first.tolist(), second.tolist(), np.where(is_first, first[:, None], second[:, None])


@pytest.mark.parametrize("model", support.MODELS)
@pytest.mark.parametrize("name", generation_configs.NAMES)
def test_sampler_gives_generates_scores(name, model):
    logits = support.real_logits(model)
    firsts, seconds, prompt = likely_text(logits)
    fields = generation_configs.named(name, firsts, seconds)
    assert_follows_generate(Sampler(fields), logits, prompt, run_generate(logits, prompt, fields))


@pytest.mark.parametrize("overrides", [{}, {"top_k": None}, {"min_new_tokens": 0}], ids=str)
def test_sampler_has_generates_defaults_and_overrides(overrides):
    logits = support.normal(8, 5003)
    firsts, _, prompt = likely_text(logits)
    fields = {"do_sample": True, "top_k": None, "min_length": 9, "eos_token_id": firsts[0]}
    generated = run_generate(logits, prompt, fields, **overrides)
    sampler = Sampler(transformers.GenerationConfig(**fields), **overrides)
    assert sampler == Sampler(fields, **overrides)
    assert_follows_generate(sampler, logits, prompt, generated)


def test_sampler_is_greedy_as_generate_is():
    logits = support.normal(8, 5003)
    firsts, seconds, prompt = likely_text(logits)
    fields = generation_configs.named("everything", firsts, seconds) | {"do_sample": False}
    output = run_generate(logits, prompt, fields).sequences[:, prompt.shape[-1] :].numpy()
    for step in range(3):  # No sequence can end sooner, and then be padded.
        so_far = np.where(np.arange(4) < step, output, -1)
        tokens = Sampler(fields)(support.key(step), logits, prompt, so_far)
        np.testing.assert_array_equal(tokens, output[:, step])


def test_sampler_knows_every_field_of_generation_config():
    """A field that is new to the pinned version must be honoured, refused or listed as harmless."""
    assert Sampler(**transformers.GenerationConfig().to_dict()) == Sampler()


def pretrained(kind, name):
    try:
        return kind.from_pretrained(name)
    except OSError:
        pytest.skip(f"no network to download {name}")


@pytest.fixture(scope="module")
def gpt2():
    model = pretrained(transformers.AutoModelForCausalLM, "openai-community/gpt2")
    return model.requires_grad_(False), pretrained(transformers.AutoTokenizer, model.name_or_path)


@pytest.mark.parametrize(
    ("text", "width", "ngram", "length_penalty", "last_word"),
    [
        ("I like cats. I like", 4, 2, 1.0, "<|endoftext|>"),
        ("Thanks for reading,", 4, 3, 2.0, "<|endoftext|>"),
        ("The recipe calls for", 3, 2, 0.0, "."),
        ("The recipe calls for", 3, 2, 1.5, "."),
        ("She opened the door", 5, 0, 0.6, "."),
    ],
)
def test_the_beam_search_recipe(gpt2, text, width, ngram, length_penalty, last_word):
    model, tokenizer = gpt2
    prompt, (eos,) = tokenizer.encode(text), tokenizer.encode(last_word)

    def next_logits(prompt, outputs):
        texts = [prompt + [token for token in row if token >= 0] for row in outputs.tolist()]
        return model(torch.tensor(texts), logits_to_keep=1).logits[:, -1].numpy()

    beam_search = pages.run("recipes.md", "Beam search")["beam_search"]
    found = beam_search(next_logits, prompt, eos, 16, width, ngram, length_penalty)
    theirs = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=16,
        eos_token_id=eos,
        pad_token_id=eos,
        num_beams=width,
        num_return_sequences=width,
        no_repeat_ngram_size=ngram,
        length_penalty=length_penalty,
        output_scores=True,
        return_dict_in_generate=True,
    )
    sequences = theirs.sequences[:, len(prompt) :].tolist()
    assert [tokens + [eos] * (len(sequences[0]) - len(tokens)) for _, tokens in found] == sequences
    np.testing.assert_allclose([score for score, _ in found], theirs.sequences_scores, rtol=1e-4)


def test_the_guidance_recipe(gpt2):
    model, tokenizer = gpt2
    prompt, negative = (torch.tensor([tokenizer.encode(x)]) for x in ("A happy day:", "A day:"))
    theirs = model.generate(
        prompt,
        negative_prompt_ids=negative,
        guidance_scale=2.5,
        max_new_tokens=1,
        output_scores=True,
        return_dict_in_generate=True,
    )
    guided = pages.run("recipes.md", "Classifier-free guidance")["guided"]
    ours = guided(*(model(x).logits[:, -1].numpy() for x in (prompt, negative)), 2.5)
    np.testing.assert_allclose(ours, theirs.scores[0], atol=1e-3)


@pytest.mark.parametrize("temperature", [0.0, 0.6])
def test_the_whisper_recipe(temperature):
    model = pretrained(transformers.WhisperForConditionalGeneration, "openai/whisper-tiny")
    config = model.generation_config
    torch.manual_seed(0)
    # Whisper's own `generate` wraps this one, and does not return the model's logits.
    theirs = transformers.GenerationMixin.generate(
        model,
        torch.randn(1, 80, 3000) / 4,
        decoder_input_ids=torch.tensor([[50258, 50259, 50359, 50363]]),  # English, no timestamps.
        max_new_tokens=6,
        output_scores=True,
        output_logits=True,
        return_dict_in_generate=True,
        **({"do_sample": True, "top_k": 0, "temperature": temperature} if temperature else {}),
    )
    whisper_step = pages.run("recipes.md", "Whisper's log-probability")["whisper_step"]
    for step, (logits, scores) in enumerate(zip(theirs.logits, theirs.scores, strict=True)):
        suppressed = config.suppress_tokens + ([] if step else config.begin_suppress_tokens)
        drawn = whisper_step(support.key(step), logits.numpy(), suppressed, temperature)
        wanted = support.categorical(support.key(step), scores.numpy())
        assert drawn.token == (wanted if temperature else scores.argmax().item())
        token = torch.tensor(drawn.token.tolist())
        logprob = model._retrieve_avg_logprobs([scores[0]], token, temperature)
        np.testing.assert_allclose(drawn.logprob[0], logprob, atol=1e-4)
