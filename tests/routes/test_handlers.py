"""The FFI targets, called directly. They trust nothing that Python checked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, normal

from jax_sample import workspace_size
from jax_sample._backends.ffi import modules
from jax_sample._spec.arrays import without
from jax_sample._spec.table import MEAN_RESULTS, RESULTS
from jax_sample._spec.table import OPERANDS as OPERAND_TABLE

LOGITS = normal(3, 100)
OPERANDS = {"logits": LOGITS, "key": np.zeros((1, 2), np.uint32), "top_k": np.int32([[1]])}


def shaped(*shape, dtype=jnp.int32):
    return jax.ShapeDtypeStruct(shape, dtype)


def call(native, operands=None, results=None, **attributes):
    workspace = shaped(workspace_size(LOGITS.shape, LOGITS.dtype), dtype=jnp.uint8)
    operands = {n: x for n, x in (OPERANDS | (operands or {})).items() if x is not None}
    results = {"token": shaped(3), "workspace": workspace} | (results or {})
    attributes = {"operands": " ".join(operands), "results": " ".join(results)} | attributes
    target = jax.ffi.ffi_call(modules.TARGETS[native], list(results.values()))
    return jax.device_get(
        jax.jit(lambda *arrays: target(*arrays, **attributes)[0])(*operands.values())
    )


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (
            {"operands": {"logits": LOGITS.astype(np.int32)}},
            "S32.*float16, bfloat16, float32 and float64",
        ),
        ({"operands": {"logits": None}}, "no logits"),
        ({"operands": {"logits": LOGITS[:2]}}, r"logits has shape \[2, 100\].*batch \[3\]"),
        ({"operands": {"logits": LOGITS[0]}}, "logits has shape"),
        ({"operands": {"logits": LOGITS[:, :0]}}, "no tokens"),
        ({"operands": {"key": None}}, "needs a key"),
        ({"operands": {"key": np.zeros((3, 1), np.uint32)}}, "key has 1 values"),
        ({"operands": {"top_k": np.float32([[1]])}}, "top_k is F32.*S32"),
        ({"operands": {"top_p": np.float32([[1], [1]])}}, "top_p has shape"),
        ({"operands": {"bitmask": np.zeros((2, 4), np.int32)}}, "bitmask has shape"),
        ({"operands": {"random_val": np.float32([[1]])}}, "random_val takes no key"),
        ({"operands": {"typo": np.float32([[1]])}}, "'typo' is unknown"),
        ({"results": {"token": shaped(3, dtype=jnp.int8)}}, "token is S8"),
        ({"results": {"num_kept": shaped(2)}}, "num_kept has shape"),
        (
            {
                "results": {
                    "top_tokens": shaped(3, 2),
                    "top_logprobs": shaped(3, 1, dtype=jnp.float32),
                }
            },
            "must be equal",
        ),
        (
            {
                "results": {
                    "top_tokens": shaped(3, 101),
                    "top_logprobs": shaped(3, 101, dtype=jnp.float32),
                }
            },
            "at most 100",
        ),
        ({"kind": "other"}, "kind is 'other'"),
        ({"high_noise": np.float32(1)}, "high_noise has the wrong type"),
    ],
)
def test_a_wrong_call_is_an_error_and_the_next_one_works(native, wrong, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call(native, **wrong)
    assert_same(call(native), LOGITS.argmax(-1))


BIAS = {"bias_tokens": np.int32([[1, 2]]), "bias_values": np.float32([[1, 2]])}
DRAFT = {"logits": LOGITS[None], "key": OPERANDS["key"], "draft_tokens": np.int32([[1, 2]])}


@pytest.mark.parametrize(
    ("operands", "results", "message"),
    [
        (BIAS | {"bias_values": np.float32([[1]])}, {}, "bias_tokens"),
        (BIAS | {"bias_values": None}, {}, "bias_tokens"),
        (BIAS, {}, "workspace"),
        (BIAS, {"edit_workspace": shaped(3, 8, dtype=jnp.uint8)}, "24 bytes"),
    ],
)
def test_wrong_edits_are_an_error(operands, results, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call("fused", operands, results)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"draft_tokens": np.int32([[1]])}, "one longer"),
        ({"logits": LOGITS[None, :2]}, "logits has shape"),
        ({"draft_logits": LOGITS[None]}, "logits has shape"),
        ({"draft_columns": np.zeros((1, 2), np.int32)}, "draft_columns must be as wide"),
        ({}, "workspace"),
    ],
)
def test_a_wrong_verification_is_an_error(changes, message):
    operands = DRAFT | changes
    names = {"operands": " ".join(operands), "results": "num_accepted verified_tokens"}
    target = jax.ffi.ffi_call(modules.TARGETS["fused"], [shaped(1), shaped(1, 3)])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.device_get(jax.jit(lambda *arrays: target(*arrays, **names))(*operands.values()))


@pytest.mark.parametrize("width", [0, 2, 4])
def test_a_tree_must_be_as_wide_as_the_last_axis(width):
    lists = np.zeros((1, width), np.int32)
    target = jax.ffi.ffi_call(modules.TARGETS["fused"], [shaped(3), shaped(3)])
    names = {"operands": "logits key parents node_tokens", "results": "token path"}
    walk = jax.jit(lambda *arrays: target(*arrays, **names))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="a tree needs"):
        jax.device_get(walk(LOGITS, np.uint32([[1, 2]]), lists, lists))


def test_python_and_the_handlers_have_one_table_of_buffers():
    def type_name(dtype):
        return "logits" if dtype is None else np.dtype(dtype).name

    ours = {
        (name, "operand", type_name(operand.dtype), operand.width, operand.default)
        for name, operand in OPERAND_TABLE.items()
    }
    ours.add(("given_token", "operand", "int32", 1, None))  # Only stored programs have it.
    for name, result in without(RESULTS, *MEAN_RESULTS).items():
        width = None if isinstance(result.width, str) else result.width
        ours.add((name, "result", type_name(result.dtype), width, None))
    assert ours == {tuple(buffer) for buffer in modules.cpu.buffers() if buffer[2] != "uint8"}


def test_names_and_buffers_must_be_as_many(native):
    target = jax.ffi.ffi_call(modules.TARGETS[native], shaped(3))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="names 2 buffers, not 1"):
        jax.device_get(jax.jit(lambda x: target(x, operands="logits key", results="token"))(LOGITS))


@pytest.mark.gpu
def test_too_small_a_workspace_names_both_sizes():
    needed = workspace_size(LOGITS.shape, LOGITS.dtype)
    with pytest.raises(
        (jax.errors.JaxRuntimeError, ValueError), match=f"{needed - 1} bytes.*needs {needed}"
    ):
        call("cub", results={"workspace": shaped(needed - 1, dtype=jnp.uint8)})
    assert_same(call("cub"), LOGITS.argmax(-1))


@pytest.mark.gpu
def test_a_cuda_error_arrives_with_its_message():
    if float(jax.devices()[0].compute_capability) < 9:
        pytest.skip("the failing launch needs clusters")
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"launching the fused kernel failed: \w+"):
        call("fused", cluster_blocks=np.int64(64))
    assert_same(call("fused"), LOGITS.argmax(-1))
    assert_same(call("cub"), LOGITS.argmax(-1))
