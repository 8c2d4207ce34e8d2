import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, key

from jax_sample import apply_penalties, sample

LOGITS = np.array([[4, -4, 4, -4, 4, -np.inf]] * 2, jnp.bfloat16)
COUNTS = np.int32([[3, 1, 0, 0, 0, 1]] * 2)
PROMPT = np.array([False, False, True, True, False, False])
PENALTIES = {
    "repetition": np.float32([2, 1]),
    "presence": np.float32([0.5, -1]),
    "frequency": np.float32([0.25, 0]),
}
EXPECTED = [[0.75, -8.75, 2, -8, 4, -np.inf], [5, -3, 4, -4, 4, -np.inf]]


def test_each_row_has_its_own_penalties():
    penalised = apply_penalties(LOGITS, COUNTS, PROMPT, **PENALTIES)
    assert penalised.dtype == jnp.float32
    assert_close(np.array(penalised), EXPECTED)


def test_under_jit_and_vmap():
    mapped = jax.jit(jax.vmap(lambda x, counts, given: apply_penalties(x, counts, PROMPT, **given)))
    assert_close(np.array(mapped(LOGITS, COUNTS, PENALTIES)), EXPECTED)


def test_the_defaults_change_nothing():
    assert_close(np.array(apply_penalties(LOGITS, COUNTS)), LOGITS)


def test_none_is_off():
    penalised = apply_penalties(LOGITS, COUNTS, repetition=None, presence=None, frequency=None)
    assert_close(np.array(penalised), LOGITS)


def test_a_column_of_penalties():
    columns = {name: penalty[:, None] for name, penalty in PENALTIES.items()}
    assert_close(np.array(apply_penalties(LOGITS, COUNTS, PROMPT, **columns)), EXPECTED)


@pytest.mark.parametrize(
    ("name", "value"),
    [("repetition", 0), ("repetition", -1), ("presence", np.inf), ("frequency", np.nan)],
)
def test_an_invalid_traced_penalty_makes_its_row_invalid(name, value):
    penalties = PENALTIES | {name: jax.device_put(np.float32([PENALTIES[name][0], value]))}
    penalised = apply_penalties(LOGITS, COUNTS, PROMPT, **penalties)
    assert_close(np.array(penalised), [EXPECTED[0], [np.nan] * 6])
    assert np.array(sample(key(0), penalised, temperature=0)).tolist() == [4, -1]


@pytest.mark.parametrize("spec", [jax.P("devices"), jax.P(None, "devices")])
def test_unsharded_operands_beside_sharded_logits(spec):
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((2,), ("devices",), explicit, devices=jax.devices("cpu")[:2])):
        penalised = apply_penalties(jax.device_put(LOGITS, spec), COUNTS, PROMPT, **PENALTIES)
    assert penalised.sharding.spec[: len(spec)] == tuple(spec)
    assert_close(np.array(penalised), EXPECTED)
