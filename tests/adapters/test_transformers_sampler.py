"""`adapters.transformers.Sampler`, where transformers need not be installed."""

import re
import subprocess
import sys
import types

import generate_oracle
import generation_configs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import meshes

import jax_sample
from jax_sample.adapters.transformers import Sampler

ROWS, VOCAB, KEY = 48, 333, support.key(0)
FIRSTS, SECONDS = [0, 31, 332], [5, 32, 200]
LOGITS = support.normal(ROWS, VOCAB, scale=np.linspace(0.3, 3, ROWS)[:, None])
LOGITS[:, FIRSTS + SECONDS] += 3
LOGITS[::5, 40:] = -np.inf


def history(seed, length):
    """Few distinct tokens, with padding anywhere. The rows go from empty to full."""
    rng = np.random.default_rng(seed)
    tokens = rng.choice([0, 0, 0, 5, 5, 31, 32], (ROWS, length))
    return np.int32(
        np.where(rng.random(tokens.shape) < np.linspace(0, 1, ROWS)[:, None], tokens, -1)
    )


PROMPT, OUTPUT = history(1, 6), history(2, 10)


def config(name):
    return generation_configs.named(name, FIRSTS, SECONDS)


def expected(fields, logits=LOGITS, prompt=PROMPT, output=OUTPUT):
    rows = zip(logits, prompt, output, strict=True)
    return np.stack([generate_oracle.scores(fields, x, p[p >= 0], o[o >= 0]) for x, p, o in rows])


@pytest.mark.parametrize("name", generation_configs.NAMES)
def test_fields_follow_the_rules(name):
    wanted = expected(config(name))
    assert np.array_equal(wanted, LOGITS) == (name == "min_new_tokens replaces min_length")
    filtered = Sampler(config(name)).filter_logits(LOGITS, PROMPT, OUTPUT)
    assert filtered.dtype == jnp.float32
    generation_configs.assert_same_distribution(filtered, wanted)


@pytest.mark.parametrize("name", ["usual", "late filters on the row", "everything"])
def test_the_token_is_categoricals_and_a_bad_row_gives_minus_one(name):
    logits = LOGITS.copy()
    logits[1, 100], logits[2] = np.nan, -np.inf
    sampler, wanted = Sampler(config(name)), support.categorical(KEY, expected(config(name)))
    wanted[1:3] = -1
    tokens = sampler(KEY, logits, PROMPT, OUTPUT)
    assert tokens.dtype == jnp.int32
    np.testing.assert_array_equal(tokens, wanted)
    assert np.isnan(sampler.filter_logits(logits, PROMPT, OUTPUT)[1:3]).all()


def test_without_do_sample_it_is_greedy_after_the_bans():
    sampler = Sampler(config("trigrams") | config("late filters on a list"), do_sample=False)
    wanted = expected(config("trigrams")).argmax(-1)
    np.testing.assert_array_equal(sampler(KEY, LOGITS, PROMPT, OUTPUT), wanted)
    kept = np.isfinite(sampler.filter_logits(LOGITS, PROMPT, OUTPUT))
    np.testing.assert_array_equal(kept, np.eye(VOCAB)[wanted])


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"typical_p": 0.01}, [0, 1, 1, 0]),  # Ties stay together, and the first token can go.
        ({"epsilon_cutoff": 0.9}, [1, 0, 0, 0]),
        ({"top_h": 1}, [1, 1, 1, 0]),
        ({"no_repeat_ngram_size": 9, "bad_words_ids": [[1, 1, 1, 0]]}, [1, 1, 1, 0]),
    ],
    ids=str,
)
def test_the_ends_of_each_range_on_one_short_row(fields, kept):
    row = np.float32([0.5, 0, 0, -np.inf])
    assert np.isfinite(Sampler(fields, do_sample=True).filter_logits(row, [1], [])).tolist() == kept


@pytest.mark.parametrize("top_k", [0, 50])
def test_typical_p_on_real_logits(top_k):
    logits, fields = support.real_logits("gpt2"), config("typical_p") | {"top_k": top_k}
    none = np.zeros((len(logits), 0), np.int32)
    filtered = Sampler(fields).filter_logits(logits, none, none)
    generation_configs.assert_same_distribution(filtered, expected(fields, logits, none, none))


def test_a_shared_prompt_more_batch_axes_and_a_described_head_under_strict_options():
    sampler, prompt = Sampler(config("everything")), np.tile(PROMPT[-1], (ROWS, 1))
    hidden, head = support.normal(ROWS, 8, scale=1), support.normal(8, VOCAB, seed=1, scale=1)
    described = jax_sample.Logits(hidden.reshape(6, 8, 8), head=head, bias=([7], [9.0]))
    wanted = expected(config("everything"), hidden @ head + 9 * (np.arange(VOCAB) == 7), prompt)
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.enable_x64(),
        jax.default_matmul_precision("highest"),
    ):
        got = sampler.filter_logits(described, prompt[0].tolist(), OUTPUT.reshape(6, 8, -1))
    generation_configs.assert_same_distribution(got, wanted)


@jax.debug_key_reuse(False)  # That check traces every call again.
def test_one_program_serves_a_whole_generation():
    fields = config("everything")
    output = np.full_like(OUTPUT, -1)
    Sampler(fields)(KEY, LOGITS, PROMPT, output)
    for step, key in enumerate(support.keys(1, 4)):
        wanted = support.categorical(key, expected(fields, output=output))
        sampler = Sampler(fields)  # An equal sampler shares the program.
        with jax.no_tracing():
            output[:, step] = sampler(key, LOGITS, PROMPT, output)
        np.testing.assert_array_equal(output[:, step], wanted)


def test_the_usual_fields_are_one_native_call_with_no_copy():
    sampler = Sampler(config("usual") | config("min_new_tokens"), top_k=20, suppress_tokens=[3])
    logits = jax.ShapeDtypeStruct((ROWS, 50257), jnp.bfloat16)
    assert len(support.custom_calls(sampler, KEY, logits, PROMPT, OUTPUT)) == 1
    program = jax.jit(sampler).lower(KEY, logits, PROMPT, OUTPUT).compile().as_text()
    assert not re.search(r"(pred|s32|f32)\[[\d,]*50257\]", program)  # Nothing else reads the row.
    assert support.scratch_bytes(sampler, KEY, logits, PROMPT, OUTPUT) < logits.size


def test_the_rare_filters_after_a_top_k_make_no_copy():
    sampler = Sampler(config("late filters on a list"), top_h=0.9)
    logits = jax.ShapeDtypeStruct((ROWS, 50257), jnp.bfloat16)
    assert support.scratch_bytes(sampler, KEY, logits, PROMPT, OUTPUT) < logits.size


@pytest.mark.parametrize("name", ["late filters on the row", "late filters on a list"])
def test_typical_p_sorts_nothing(name):
    program = jax.jit(Sampler(config(name))).lower(KEY, LOGITS, PROMPT, OUTPUT)
    assert not re.search(r"hlo\.(sort|top_?k)", program.as_text())


@pytest.mark.usefixtures("_on_the_cpu")
@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("name", "output_is_sharded"),
    [("late filters on the row", True), ("everything", True), ("everything", False)],
)
def test_a_sharded_batch_needs_no_collective(name, output_is_sharded, axes):
    mesh, prompt = meshes.make_mesh(axes, rows=4), np.tile(PROMPT[-1], (ROWS, 1))
    logits, output = jax.device_put((LOGITS, OUTPUT), NamedSharding(mesh, P("rows")))
    output = output if output_is_sharded else OUTPUT
    tokens, collectives = meshes.run(Sampler(config(name)), KEY, logits, prompt[0], output)
    assert not collectives
    assert tokens.sharding.spec == P("rows")
    wanted = support.categorical(KEY, expected(config(name), prompt=prompt))
    np.testing.assert_array_equal(tokens, wanted)


def test_transformers_and_torch_are_not_imported():
    code = (
        "import sys\n"
        "sys.modules.update(transformers=None, torch=None)\n"
        "from jax_sample.adapters.transformers import Sampler\n"
        "Sampler(do_sample=True)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ({"top_k": None, "top_p": None, "bad_words_ids": None, "num_beams": None}, {"top_k": 50}),
        ({"top_k": 40.0, "temperature": 2, "do_sample": 1}, {"top_k": 40, "temperature": 2.0}),
        ({"top_k": np.int64(-1), "top_p": np.float32(0.5)}, {"top_k": 0, "top_p": 0.5}),
        ({"min_length": 3.0, "eos_token_id": 2}, {"min_length": 3, "eos_token_id": [2]}),
        ({"temperature": 0, "typical_p": 0.5}, {"do_sample": False}),
        ({"do_sample": None, "top_p": -1}, {"do_sample": False}),
        ({"sequence_bias": {(1, 2): 3}}, {"sequence_bias": [[[1, 2], 3.0]]}),
        ({"suppress_tokens": np.array([-1, 4])}, {"suppress_tokens": [4]}),
        ({"suppress_tokens": [], "bad_words_ids": [], "eta_cutoff": 1, "epsilon_cutoff": 0}, {}),
        ({"num_beams": 1, "guidance_scale": 1.0, "penalty_alpha": 0.6, "length_penalty": 2}, {}),
        ({"max_length": 9, "lang_to_id": {}, "_commit_hash": "0", "of_a_later_version": 1}, {}),
    ],
    ids=str,
)
def test_configs_as_people_have_them(written, clean):
    written = {"do_sample": True} | written
    wanted = Sampler(**{"do_sample": True} | clean)
    assert Sampler(written) == Sampler(types.SimpleNamespace(to_dict=lambda: written)) == wanted
    assert (wanted == Sampler(do_sample=True)) == (clean in ({}, {"top_k": 50}))


def test_an_override_replaces_a_field_and_none_turns_it_off():
    fields = {"do_sample": True, "top_k": 20, "num_beams": 4, "of_the_model": 1}
    sampler = Sampler(fields, top_k=None, num_beams=1, of_the_model=2, max_new_tokens=5)
    assert sampler == Sampler(do_sample=True, top_k=0) != Sampler(do_sample=True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_beams": 4}, "num_beams is 4, .* beam search.* pass num_beams=1"),
        ({"forced_bos_token_id": 0}, "forced_bos_token_id is 0, .* pass forced_bos_token_id=None"),
        ({"penalty_alpha": 0.6, "do_sample": False}, "penalty_alpha is 0.6, which changes"),
        ({"temprature": 0.7}, "temprature is not a field"),
        ({"temperature": -1}, "temperature is -1"),
        ({"top_p": "0.9"}, "top_p is '0.9'; it must be a number"),
        ({"top_k": 0.5}, "top_k is 0.5; it must be a whole number"),
        ({"top_h": 0}, "top_h is 0; it must be a number above 0"),
        ({"typical_p": float("nan")}, "typical_p is nan"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0; it must be a number above 0"),
        ({"do_sample": "false"}, "do_sample is 'false'; it must be true or false"),
        ({"bad_words_ids": [1, 2]}, "bad_words_ids is .1, 2.; it must be lists of tokens"),
        ({"bad_words_ids": [[-1, 2]]}, "bad_words_ids is"),
        ({"sequence_bias": {"(1,)": 2.0}}, "sequence_bias is .*; it must be pairs"),
        ({"config": "generation_config.json"}, "config is .*; it must be a GenerationConfig"),
    ],
    ids=str,
)
def test_a_bad_config_is_refused_by_name(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Sampler(**{"do_sample": True} | fields)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (OUTPUT[:3], r"output_tokens has shape \(3, 10\)"),
        (np.float32(OUTPUT), "output_tokens has dtype float32"),
        ([[1], [1, 2]], "output_tokens has rows of different lengths"),
    ],
)
def test_a_bad_list_is_refused_by_name(output, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Sampler()(KEY, LOGITS, PROMPT, output)
