import jax
import jax.numpy as jnp
import numpy as np
from support import assert_close

from jax_sample import apply_penalties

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
