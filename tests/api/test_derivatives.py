"""Each differentiable result in each float input, to second order, against plain JAX in float64.

The last row is padding, and so are a head's columns past `vocab_size`. Ours hold NaN there, and the
reference's hold numbers.
"""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KINDS, key, plain

import jax_sample
from jax_sample._spec.tuning import Tuning

ROWS, FEATURES, VOCAB, SIZE = 7, 4, 40, 37
FIELDS = ["head_bias", "soft_cap", "vocab_size", "allowed", "bias", "penalties"]
SOURCES = ["stored", "head", "embedding"]
FILTERS = {"top_k": 12, "top_p": 0.9, "min_p": 0.01}
COUNTS = np.arange(ROWS) < ROWS - 1
KEY = key(0)


@dataclasses.dataclass(frozen=True)
class Case:
    function: str
    kind: str
    source: str
    seed: int  # With 0, the `Logits` has every field.

    def __str__(self):
        return "-".join(map(str, dataclasses.astuple(self)))

    @functools.cached_property
    def inputs(self):
        rng = np.random.default_rng(self.seed)
        on = {field for field in FIELDS if not self.seed or rng.random() < 0.5}
        floats = {
            "temperature": rng.uniform(0.6, 1.5, ROWS),
            "values": rng.normal(size=(ROWS, VOCAB)),
        }
        floats["other"] = 2 * rng.normal(size=(ROWS, VOCAB + 3))
        lists = {"tokens": rng.integers(0, SIZE, (ROWS, 3))}
        if self.source != "stored":
            head = rng.normal(size=(FEATURES, VOCAB))
            floats["values"] = rng.normal(size=(ROWS, FEATURES))
            floats[self.source] = head if self.source == "head" else head.T
            floats |= {"head_bias": rng.normal(size=VOCAB)} if "head_bias" in on else {}
        lists |= {
            name: x for name, x in {"soft_cap": 3.0, "vocab_size": SIZE}.items() if name in on
        }
        if "allowed" in on:
            lists["allowed"] = rng.integers(-1, VOCAB, (ROWS, 60))
        if "bias" in on:
            floats["bias"] = rng.normal(size=(ROWS, 9)) * (rng.random(9) < 0.8)
            lists["bias_tokens"] = rng.integers(-1, 12, (ROWS, 9))
        if "penalties" in on:
            lists |= {f"{n}_tokens": rng.integers(-1, 20, (ROWS, 8)) for n in ("output", "prompt")}
            floats |= {"repetition": rng.uniform(1, 2, ROWS), "frequency": rng.random(ROWS)}
            floats["presence"] = np.array(0.3)
        floats = {name: np.float32(x) for name, x in floats.items()}
        return floats, lists, {n: np.float32(rng.normal(size=x.shape)) for n, x in floats.items()}

    def with_garbage(self):
        floats, lists = jax.tree.map(np.array, self.inputs[0]), self.inputs[1]
        for name in floats.keys() - {"head", "embedding", "head_bias", "presence"}:
            floats[name][-1] = np.nan
        if "vocab_size" in lists:
            for name in floats.keys() & {"head", "embedding", "head_bias"}:
                (floats[name].T if name == "head" else floats[name])[SIZE:] = np.nan
        return floats

    def logits(self, floats):
        lists, fields = self.inputs[1], {}
        if "bias" in floats:
            fields["bias"] = lists["bias_tokens"], floats["bias"]
        if "repetition" in floats:
            amounts = {name: floats[name] for name in ("repetition", "presence", "frequency")}
            history = lists["output_tokens"], lists["prompt_tokens"]
            fields["penalties"] = jax_sample.Penalties(*history, **amounts)
        names = ("head", "embedding", "head_bias", "soft_cap", "vocab_size", "allowed")
        fields |= {name: (floats | lists)[name] for name in names if name in floats | lists}
        return jax_sample.Logits(floats["values"], **fields)

    def ours(self, floats, implementation):
        """The float results, and those that the derivatives hold constant."""
        # An embedding goes through slices, and a head through one product.
        tuning = Tuning(implementation, least_slice_rows=4 if self.source == "embedding" else 256)
        tuning = tuning._replace(most_slice_rows=tuning.least_slice_rows)
        logits, tokens = self.logits(floats), self.inputs[1]["tokens"]
        options = {"temperature": floats["temperature"], "implementation": tuning}
        z = jax_sample.filter_logits(logits, **FILTERS, **options)
        held, reporting = {"kept": jnp.isfinite(z)}, options | FILTERS | {"kind": self.kind}
        match self.function:
            case "array":
                return {"array": logits.array(), "z": z}, held
            case "log_prob":
                # The last token that is kept, since any other might have no gradient to compare.
                held["drawn"] = jnp.where(held["kept"], jnp.arange(VOCAB), 0).max(-1)
                return {"drawn": jax_sample.log_prob(logits, held["drawn"], **reporting)}, held
            case "score":
                found = jax_sample.score(logits, tokens, top_n=2, where=COUNTS, **reporting)
                names = ("logprob", "entropy", "top_logprobs", "logsumexp", "mean_logprob")
                return {n: getattr(found, n) for n in names}, held | {"top": found.top_tokens}
            case "sample":
                found = jax_sample.sample_with_logprobs(KEY, logits, top_n=2, **reporting)
                held |= {"drawn": found.token, "top": found.top_tokens}
                return {"drawn": found.logprob, "top_logprobs": found.top_logprobs}, held
            case "divergences":
                kl = jax_sample.kl_divergence(logits, floats["other"], **options)
                js = jax_sample.js_divergence(floats["other"], logits, beta=0.3, **options)
                return {"kl": kl, "js": js}, held

        def loss(logits, temperature):
            found = jax_sample.score(logits, **reporting | {"temperature": temperature})
            return found.entropy * floats["other"][0, 0]

        total = jax_sample.sum_loss(loss, logits, floats["temperature"], where=COUNTS)
        return {"sum": jnp.full(ROWS, total)}, held

    def reference(self, floats, held):
        lists, temperature = self.inputs[1], floats["temperature"][:, None]
        final, exists = plain.logits(floats, lists)
        x, kept = final / temperature, exists
        if self.kind == "raw":
            x, kept = plain.logits(floats, lists, edited=False)
        elif self.kind == "filtered":
            kept = jnp.where(COUNTS[:, None], held["kept"], True)
        logprobs, total = plain.log_softmax(x, kept)
        other = plain.log_softmax(floats["other"] / temperature, True)[0]
        padded, has = (jnp.pad(x, ((0, 0), (0, 3))) for x in (logprobs, kept))
        row_max = jax.lax.stop_gradient(final.max(-1, keepdims=True, where=exists, initial=-99))
        take = functools.partial(jnp.take_along_axis, logprobs, axis=-1, mode="clip")
        return {
            "array": jnp.where(exists, final, 0),
            "z": jnp.where(held["kept"], (final - row_max) / temperature, 0),
            "logprob": take(lists["tokens"]),
            "drawn": take(held.get("drawn", lists["tokens"][:, 0])[:, None])[:, 0],
            "top_logprobs": take(held.get("top", lists["tokens"])),
            "entropy": plain.entropy(logprobs),
            "logsumexp": total,
            "mean_logprob": logprobs.sum(-1) / kept.sum(-1, dtype=x.dtype),
            "kl": plain.kl(padded, other, has),
            "js": plain.js(other, padded, True, has, 0.3),
            "sum": jnp.full(ROWS, plain.entropy(logprobs)[:-1].sum() * floats["other"][0, 0]),
        }


def weighed(results):
    """A masked loss, as a user writes one. Each value has a weight of its own."""
    total = 0
    for name, x in results.items():
        weights = np.random.default_rng(list(name.encode())).normal(size=x.shape)
        weights[-1] = 0
        total += jnp.where((weights != 0) & (x != -jnp.inf), x, 0).ravel() @ np.float32(
            weights
        ).ravel().astype(x.dtype)
    return total


def to_second_order(loss, floats, direction):
    def along(tree):
        return sum((tree[name] * direction[name]).sum() for name in tree)

    gradient, curvature = jax.jvp(jax.grad(loss), (floats,), (direction,))
    value, slope = jax.jvp(loss, (floats,), (direction,))
    in_reverse = jax.grad(lambda floats: along(jax.grad(loss)(floats)))(floats)
    return value, slope, gradient, curvature, in_reverse


def cases(seeds):
    with_kinds = itertools.product(["score", "sample", "log_prob", "sum_loss"], KINDS)
    for function, kind in [*with_kinds, ("array", "tempered"), ("divergences", "tempered")]:
        yield from (Case(function, kind, source, seed) for source in SOURCES for seed in seeds)


QUICK = [
    Case("score", "raw", "embedding", 0),
    Case("score", "tempered", "stored", 0),
    Case("score", "filtered", "head", 0),
    Case("sample", "raw", "head", 1),
    Case("sample", "filtered", "stored", 2),
    Case("log_prob", "tempered", "embedding", 3),
    Case("log_prob", "filtered", "embedding", 0),
    Case("sum_loss", "tempered", "embedding", 4),
    Case("array", "tempered", "head", 0),
    Case("divergences", "tempered", "embedding", 5),
]
SLOW = [pytest.param(case, marks=pytest.mark.slow) for case in cases([0, 6]) if case not in QUICK]


@pytest.mark.parametrize("case", QUICK + SLOW, ids=str)
def test_to_second_order(case):
    # The derivatives are plain JAX around any back end, so the cases take turns.
    implementation = "xla" if case.seed == 2 or (case.seed == 6 and case.source == "head") else None
    floats, _, direction = case.inputs

    @jax.jit
    def ours(floats):
        results, held = case.ours(floats, implementation)
        found = to_second_order(
            lambda x: weighed(case.ours(x, implementation)[0]), floats, direction
        )
        return found, held, results

    with jax.default_matmul_precision("highest"):
        got, held, results = jax.device_get(ours(case.with_garbage()))

    def reference(floats):
        everything = case.reference(floats, held)
        return weighed({name: everything[name] for name in results})

    with jax.enable_x64():
        wide = jax.tree.map(np.float64, (floats, direction))
        wanted = jax.device_get(jax.jit(functools.partial(to_second_order, reference))(*wide))
    assert np.abs(wanted[3]["values"]).max() > 0.01
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(wanted), strict=True):
        tolerance = 3e-5 * max(1, np.abs(b).max())
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance, err_msg=str(path))
