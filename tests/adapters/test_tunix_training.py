"""The tunix adapter in that library's trainers, with its own models."""

import importlib
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import meshes

pytest.importorskip("tunix")
nnx = importlib.import_module("flax.nnx")
qwix = importlib.import_module("qwix")
dpo_trainer = importlib.import_module("tunix.sft.dpo.dpo_trainer")
tunix = importlib.import_module("tunix_support")
common, install = tunix.common, tunix.install

VOCAB = 2000
TOKENS = np.random.default_rng(0).integers(3, VOCAB, (64, 37), np.int32)
TOKENS[::2, :2] = TOKENS[::3, -5:] = 0
PROMPTS, COMPLETIONS = TOKENS[:, :4], TOKENS[:, 4:]


def scores(graph, state, prompts=PROMPTS, completions=COMPLETIONS, **options):
    defaults = {"stop_gradient": False, "return_entropy": True, "temperature": 0.7}
    return common.compute_per_token_logps(
        graph, state, prompts, completions, 0, 2, **defaults | options
    )


def training_step(model, **options):
    """A function that gives the gradients and the scores, and its argument."""
    graph, parameters, rest = nnx.split(model, nnx.Param, ...)

    def loss(parameters):
        found = scores(graph, nnx.merge_state(parameters, rest), **options)
        # The first position of a packed row is padding, whose entropy tunix's two ways differ on.
        found = [x[:, 1:] for x in jax.tree.leaves(found)]
        return sum(jnp.cos(x).mean() for x in found), found

    return jax.grad(loss, has_aux=True), parameters


def assert_agree(got, wanted, tolerance=1e-4):
    for x, y in zip(*map(jax.tree.leaves, (got, wanted)), strict=True):
        np.testing.assert_allclose(x, y, atol=tolerance * np.abs(y).max() + 1e-7)


def compare(install, function, *arguments, tolerance=1e-4):
    """Checks that the results are tunix's in no more memory, and says if no logits are stored."""
    own = jax.jit(function).lower(*arguments).compile()
    install()
    ours = jax.jit(function).lower(*arguments).compile()
    assert_agree(ours(*arguments), own(*arguments), tolerance)
    assert "jax_sample" in ours.as_text()
    scratch, own_scratch = (x.memory_analysis().temp_size_in_bytes for x in (ours, own))
    assert scratch <= own_scratch + 256  # A handler's own workspace is a few words.
    batches = re.findall(rf"\[([\d,]+),{VOCAB}\]", ours.as_text())
    return all(math.prod(map(int, x.split(","))) < COMPLETIONS.size for x in batches)


@pytest.mark.parametrize("name", tunix.MODELS)
def test_each_model_is_scored_from_its_hidden_states(name, install):
    """Among them are tied and untied heads, and soft caps."""
    assert compare(install, *training_step(tunix.tiny_model(name, VOCAB)))


PACKED = {
    "prompts": TOKENS[:, :0],
    "completions": TOKENS,
    "segment_ids": np.tile(np.int32([1] * 20 + [2] * 17), (64, 1)),
    "segment_positions": np.tile(np.int32([*range(20), *range(17)]), (64, 1)),
}


@pytest.mark.parametrize(
    "options",
    [
        PACKED,
        {"topk_token_ids": np.stack([COMPLETIONS[::-1], COMPLETIONS // 2], -1)},
        {"stop_gradient": True, "return_entropy": False, "temperature": 0.0},
    ],
    ids=["packed", "top-k ids", "reference"],
)
def test_tunixs_options(options, install):
    assert compare(install, *training_step(tunix.tiny_model("qwen3", VOCAB), **options))


@pytest.mark.parametrize("rows", [8, 64], ids=["stored", "unstored"])
def test_the_reference_pass_of_a_model_that_casts_its_logits(rows, install):
    graph, state = nnx.split(tunix.tiny_model("qwen3", VOCAB, dtype=jnp.bfloat16))

    def reference(state):
        options = {"stop_gradient": True, "return_entropy": False}
        return scores(graph, state, PROMPTS[:rows], COMPLETIONS[:rows], **options)

    compare(install, reference, state, tolerance=0.02)


def with_lora(model, modules, **options):
    provider = qwix.LoraProvider(module_path=modules, rank=2, alpha=2.0, **options)
    model = qwix.apply_lora_to_model(model, provider, **model.get_model_input(), rngs=nnx.Rngs(0))
    nnx.update(model, tunix.at_random(nnx.state(model, nnx.LoRAParam)))
    return model


@pytest.mark.parametrize(("modules", "is_unstored"), [(".*_proj", True), (".*lm_head", False)])
def test_lora_is_never_dropped(modules, is_unstored, install):
    model = with_lora(tunix.tiny_model("qwen3", VOCAB, use_tied_embedding=False), modules)
    assert compare(install, *training_step(model)) == is_unstored


@pytest.mark.parametrize(
    "ending", [lambda x: x / 2, lambda x: 3 * jnp.tanh(x / 2), lambda x: x + jnp.arange(VOCAB) % 2]
)
def test_a_head_that_does_more_keeps_its_logits(ending, install, monkeypatch):
    model = tunix.tiny_model("qwen3", VOCAB)
    plain = type(model).compute_final_logits
    monkeypatch.setattr(type(model), "compute_final_logits", lambda *x: ending(plain(*x)))
    assert not compare(install, *training_step(model))


def test_chunks_that_the_user_chose_are_kept(install):
    step, parameters = training_step(tunix.tiny_model("qwen3", VOCAB), chunk_size=2)
    assert compare(install, step, parameters)
    assert f"f32[64,2,{VOCAB}]" in str(jax.make_jaxpr(step)(parameters))


@pytest.mark.parametrize("rows", [8, 64], ids=["stored", "unstored"])
def test_a_diverged_model_does_not_look_certain(rows, install):
    graph, state = nnx.split(tunix.tiny_model("qwen3", VOCAB))
    install()
    broken = jax.tree.map(lambda x: x * np.nan, state)
    logprobs, entropy = scores(graph, broken, PROMPTS[:rows], COMPLETIONS[:rows])
    np.testing.assert_allclose([-logprobs, entropy], np.log(VOCAB), rtol=1e-6)


def dpo_logps(model):
    real = jnp.array(TOKENS > 0)
    inputs = common.build_positions_from_mask(real), common.make_causal_attn_mask(real)
    return dpo_trainer.compute_logps(model, TOKENS, *inputs, 33, real[:, 4:])[:2]


def test_dpo(install):
    graph, state = nnx.split(tunix.tiny_model("qwen3", VOCAB))

    def loss(state):
        chosen, rejected = dpo_logps(nnx.merge(graph, state))
        return -jax.nn.log_sigmoid(0.01 * (chosen - rejected)).mean()

    assert compare(install, jax.value_and_grad(loss), state)


def test_dropout_moves_on_between_dpos_calls(install):
    def two_calls():
        model = with_lora(tunix.tiny_model("qwen3", VOCAB), ".*_proj", dropout=0.5)
        model.set_attributes(qwix_rngs=nnx.Rngs(1))
        return dpo_logps(model), dpo_logps(model)

    expected = two_calls()
    assert not np.allclose(*expected)
    install()
    assert_agree(two_calls(), expected)


@pytest.mark.parametrize(("fsdp", "tp"), [(2, 1), (2, 4)])
def test_a_mesh_as_tunix_enters_it(fsdp, tp, install):
    step, parameters = training_step(tunix.tiny_model("qwen3", VOCAB))
    mesh = meshes.make_mesh(fsdp=fsdp, tp=tp)

    def placed(array):
        spec = jax.P("tp", "fsdp") if len(array) == VOCAB else jax.P()
        return jax.device_put(array, jax.NamedSharding(mesh, spec))

    parameters = jax.tree.map(placed, parameters)
    with mesh:
        compare(install, step, parameters)
        program = jax.jit(step).lower(parameters).compile().as_text()
    assert f"f32[256,{VOCAB // tp}]" in program  # A slice of one device's columns.


def test_a_step_of_the_grpo_learner_is_the_same_in_less_memory():
    def run(*flags):
        script = Path(__file__).with_name("grpo_learner_step.py")
        sizes = ["--vocab=65536", "--width=64", "--layers=1", "--tokens=256"]
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
        printed = subprocess.check_output([sys.executable, script, *sizes, *flags], env=environment)
        return json.loads(printed.splitlines()[-1]).values()

    (own_peak, own_change), (peak, change) = run(), run("--install")
    assert np.abs(own_change).max() > 1e-4
    np.testing.assert_allclose(change, own_change, atol=1e-6)
    assert peak < own_peak - 2 * 4 * 1024 * 65536  # Two float32 copies of the logits.
