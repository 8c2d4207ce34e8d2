"""The custom calls of the stored programs, replayed without `jax.export`.

JAX loads an exported program for only six months. What is ours to keep is each target's calling
convention, so every call of a stored program is also kept as JSON, with the results that it gave.
`PYTHONPATH=tests python tests/stored/test_stored_calls.py` records those that are missing. Never
rewrite one. The calls with 24 uniform bits have no program, since the oldest jax cannot make one.
"""

import json
import math
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import support

from jax_sample._backends.ffi import modules
from jax_sample._spec.tuning import Tuning

STORED = Path(__file__).parent / "exported"
PROGRAMS = sorted(path for path in STORED.iterdir() if not path.suffix)
RECORDS = sorted(STORED.glob("*.calls.jsonl"))
ROWS = 3
DTYPES = {"f32": "float32", "i32": "int32", "i64": "int64", "ui8": "uint8", "ui32": "uint32"}
DTYPES |= {"f16": "float16", "bf16": "bfloat16"}

# An operand repeats its values until it has its shape.
VALUES = {
    "logits": 6 * np.sin(np.arange(20_011.0) ** 2),
    "bitmask": [-5],
    "key": [1, 2],
    "temperature": [0.8],
    "top_k": [40],
    "top_p": [0.9],
    "min_p": [0.01],
    "random_val": [0.7],
    "given_token": [113, 2, 33, 71, 12],
    "scored_tokens": [113, 2, -1, 33, 71, 12, 6000],
    "bias_tokens": [7, 113],
    "bias_values": [3, -1],
    "output_tokens": [113, 2, -1],
    "prompt_tokens": [33, 71],
    "repetition": [2],
    "presence": [1],
    "frequency": [0.5],
    "draft_tokens": [113, 2, 33],
    "earlier_tokens": [-1, -1, 113, -1, 113, 2],
    "parents": [-1, 0, 1],
    "node_tokens": [113, 2, 33],
    "draft_columns": np.where(np.arange(5120) % 2, np.arange(5120) // 2, -1),
    "draft_bitmask": [-5],
    "draft_logits": 6 * np.cos(np.arange(20_011.0) ** 2),
}


def calls_path(program):
    return program.with_suffix(".calls.jsonl")


def calls_in(record):
    return [json.loads(line) for line in record.read_text().splitlines()]


def replay(call):
    """The call's results by name, as lists."""
    attributes = {
        name: np.dtype(x[0]).type(x[1]) if isinstance(x, list) else x
        for name, x in call["attributes"].items()
    }
    values = VALUES | ({"temperature": [0]} if attributes["all_greedy"] else {})
    if "soft_cap" in attributes:
        # No two tanhs agree on whether logits that nearly tie do so after the cap.
        values["logits"] = np.round(64 * values["logits"]) / 64
    operands = {
        name: np.resize(np.array(values[name], dtype), shape)
        for name, (dtype, shape) in call["operands"].items()
    }
    types = [jax.ShapeDtypeStruct(shape, dtype) for dtype, shape in call["results"].values()]
    names = {side: " ".join(call[side]) for side in ("operands", "results")}
    arrays = jax.ffi.ffi_call(call["target"], types)(*operands.values(), **names, **attributes)
    results = dict(zip(call["results"], map(np.array, arrays), strict=True))
    if "cut_index" in results:
        # Any cut between the same two tokens will do.
        logits = operands["logits"][..., : attributes.get("vocab_size")]
        ties = results.pop("stored_cut" if "stored_cut" in results else "cut_logit")
        ties = ties.reshape(*logits.shape[:-1], -1)
        early = np.arange(logits.shape[-1]) <= results.pop("cut_index")[..., None]
        results["above_cut"] = (
            (logits > ties[..., -1:]) | ((logits >= ties[..., :1]) & early)
        ).sum(-1)
    if "top_logits" in results:
        # These lists come in any order, and are too long to keep whole.
        results = {n: np.sort(x)[..., ::256] if x.ndim > 1 else x for n, x in results.items()}
    if "path" in results:
        # Only the nodes on the path have results.
        path = results.pop("path")
        at_nodes = np.arange(len(path))[:, None], np.maximum(path, 0)
        results = {n: x[at_nodes] for n, x in results.items() if "workspace" not in n}
    return {name: x.tolist() for name, x in results.items() if "workspace" not in name}


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.name)
def test_recorded_calls_give_the_same_results(record):
    calls = calls_in(record)
    assert calls
    if "cub" in record.name and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    for call in calls:
        got = replay(call)
        assert got.keys() == call["expected"].keys()
        for name, expected in call["expected"].items():
            support.assert_close(got[name], expected, err_msg=f"{name} of {call}")


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.name)
def test_no_recorded_call_needs_more_scratch_on_a_gpu_than_it_has(record):
    def described(side):
        return {name: tuple(x) for name, x in call[side].items() if "workspace" not in name}

    for call in calls_in(record):
        operands, results = described("operands"), described("results")
        attributes = {n: x[1] if isinstance(x, list) else x for n, x in call["attributes"].items()}
        attributes |= {"operands": " ".join(operands), "results": " ".join(results)}
        implementation = call["target"].split("_")[2]
        needed = modules.cpu.workspaces(
            "cuda", implementation, [*operands.values()], [*results.values()], attributes
        )
        stored = {name: math.prod(shape) for name, (_, shape) in call["results"].items()}
        # Without the tiles' workspaces, a fused call takes another route.
        optional = ("workspace", "softmax_workspace") if implementation == "fused" else ()
        for name, size in needed.items():
            is_optional = name.removeprefix("draft_") in optional
            assert size <= stored.get(name, size if is_optional else 0), (name, call)


def test_the_records_have_every_buffer_and_attribute():
    calls = [call for record in RECORDS for call in calls_in(record)]
    recorded = {name for call in calls for side in ("operands", "results") for name in call[side]}
    # Only a sharded call has a place in the noise, and these are for one device.
    assert {name for name, *_ in modules.cpu.buffers()} - recorded == {"noise_place"}
    source = (Path(__file__).parents[2] / "xla_ffi/binding/attributes.h").read_text()
    attributes = set(re.findall(r'name == "(\w+)"', source)) - {"operands", "results"}
    assert attributes - {name for call in calls for name in call["attributes"]} <= {*Tuning._fields}


def parse_attribute(text):
    if number := re.fullmatch(r"(\S+) : (\w+)", text):
        return [DTYPES[number[2]], json.loads(number[1])]
    return json.loads(text)


def parse_types(names, text):
    """Operands past the named ones hold the results' symbolic shapes, which XLA never sees."""
    types = [x.replace("?", str(ROWS)).split("x") for x in re.findall(r"tensor<(.*?)>", text)]
    return {
        name: [DTYPES[dtype], [*map(int, shape)]]
        for name, (*shape, dtype) in zip(names.split(), types, strict=False)
    }


def parse_calls(module):
    pattern = r"@(jax_sample_\w+)\(.*backend_config = \{(.*?)\}.* : (\(.*\)) -> (.*)"
    for target, config, operands, results in re.findall(pattern, module):
        attributes = {n: parse_attribute(x) for n, x in re.findall(r"(\w+) = ([^,]+)", config)}
        yield {
            "target": target,
            "operands": parse_types(attributes.pop("operands"), operands),
            "results": parse_types(attributes.pop("results"), results),
            "attributes": attributes,
        }


def record(program):
    """The CPU's handler gives the expected results for every target."""
    module = jax.export.deserialize(bytearray(program.read_bytes())).mlir_module()
    lines = dict.fromkeys(
        json.dumps(
            call | {"expected": replay(call | {"target": call["target"].replace("cub", "fused")})}
        )
        for call in parse_calls(module)
    )
    calls_path(program).write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    for program in PROGRAMS:
        if not calls_path(program).exists():
            record(program)
