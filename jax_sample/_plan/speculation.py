"""Verifies a chain or a tree of drafted tokens, and scores the tokens that come of it."""

from typing import Any

import jax
import jax.numpy as jnp

from .._backends import primitive
from .._math import bitmasks, edits, elementwise, heads, trees
from .._math.columns import whole_vocab
from .._spec.arrays import Arrays, only, parts_of_logits, prefixed, without
from .._spec.request import Request
from .._spec.table import INT32_MAX, NOISE, PER_SEQUENCE, TOP_RESULTS, TREE
from . import drawing
from .sharding import shards


def verify_chain(operands: Arrays, request: Request, of_draft: Request | None) -> Arrays:
    """`of_draft` describes the draft's logits, if there are any."""
    tokens, drafter = operands["draft_tokens"], parts_of_logits("draft_", operands)
    length, positions = tokens.shape[-1], tokens.shape[-1] + 1
    target = without(operands, "draft_tokens", "draft_vocab", *NOISE, *prefixed("draft_", drafter))
    target = _by_position(heads.applied(target, request), _earlier(tokens, positions))
    verifying = edits.with_allowed_in_bitmask(target, request) | only(
        operands, "draft_tokens", *NOISE
    )
    of_verdict = request.but(
        results=("num_accepted", "verified_tokens"),
        kind="filtered",
        top_n=0,
        num_positions=positions,
    )
    if of_draft is None or length == 0:
        of_verdict = of_verdict.but(by_block=False)
    else:
        drafter, in_draft = heads.applied(drafter, of_draft), tokens
        if "draft_vocab" in operands:
            vocab = whole_vocab(target, request)
            listed = operands["draft_vocab"]
            is_column = elementwise.token_indices(listed) < (of_draft.vocab_size or INT32_MAX)
            columns, is_usable, is_repeated = _columns(jnp.where(is_column, listed, -1), vocab)
            drafter["bitmask"] = bitmasks.pack(is_usable)[..., None, :]
            in_draft = jnp.where(tokens >= 0, elementwise.take(columns, tokens), -1)
            verifying["draft_columns"] = columns
            verifying["draft_tokens"] = jnp.where(elementwise.take(is_repeated, tokens), -1, tokens)
        drafter = _by_position(drafter, _earlier(in_draft, length))
        verifying |= prefixed("draft_", edits.with_allowed_in_bitmask(drafter, of_draft))
        of_verdict = of_verdict.but(
            draft_soft_cap=of_draft.soft_cap, draft_vocab_size=of_draft.vocab_size
        )
    verifying = jax.lax.stop_gradient(verifying)
    if request.vocab_axis is None:
        verdict = primitive.solve(verifying, of_verdict)
    else:
        verdict = shards.with_whole_rows(primitive.solve, verifying, of_verdict)

    results = {"tokens": verdict["verified_tokens"], "num_accepted": verdict["num_accepted"]}
    if "logprob" not in request.results:
        return results
    of_positions = request.but(batch=(*request.batch, positions), by_block=False)
    scores = drawing.scores_of(results["tokens"], target, of_positions, *TOP_RESULTS)
    return results | _up_to_the_drawn_token(scores, results)


def verify_tree(operands: Arrays, request: Request) -> Arrays:
    """The request's batch is the sequences and then their nodes."""
    tree = {name: operands[name] for name in TREE}
    parents, tokens = (x[..., 0, :] for x in tree.values())
    if "output_tokens" in operands:
        earlier = jnp.where(trees.lineage(parents), tokens[..., None, :], -1)
        operands = operands | {"earlier_tokens": earlier}
    found = drawing.solve(operands, request)

    path, nodes = found.pop("path"), elementwise.token_indices(parents)
    found = {name: _along(path, x) for name, x in found.items()}
    is_misplaced = ((parents < -1) | (parents >= nodes)) & (nodes > 0)
    failed = (is_misplaced | ((path >= 0) & (found["token"] < 0))).any(-1, keepdims=True)
    path = jnp.where(failed, -1, path)
    results = {
        "tokens": jnp.where(path >= 0, found.pop("token"), -1),
        # Taking off the root within the sum spares a GPU one kernel.
        "num_accepted": (jnp.int32(path >= 0) - jnp.int32(nodes == 0)).sum(-1, dtype=jnp.int32),
        "nodes": path,
    }
    return results | _up_to_the_drawn_token(found, results)


def _along(path: jax.Array, of_nodes: jax.Array) -> jax.Array:
    index = path.reshape(path.shape + (1,) * (of_nodes.ndim - path.ndim))
    return jnp.take_along_axis(of_nodes, index, path.ndim - 1, mode="clip")


def _up_to_the_drawn_token(scores: Arrays, results: Arrays) -> Arrays:
    after = jnp.where(results["num_accepted"] < 0, jnp.float32(jnp.nan), 0)

    def kept(name: str, x: jax.Array) -> jax.Array:
        rest = -1 if name == "top_tokens" else jnp.expand_dims(after, range(after.ndim, x.ndim))
        return elementwise.in_rows(results["tokens"] >= 0, x, rest)

    return {name: kept(name, x) for name, x in scores.items()}


def _earlier(tokens: jax.Array, positions: Any) -> jax.Array:
    """`[..., positions, K]`: the drafted tokens before each position, and then -1."""
    shape = (*tokens.shape[:-1], positions, tokens.shape[-1])
    position, at = (jax.lax.broadcasted_iota(jnp.int32, shape, tokens.ndim + n) for n in (-1, 0))
    return jnp.where(at < position, tokens[..., None, :], -1)


def _by_position(operands: Arrays, earlier: jax.Array) -> Arrays:
    """Gives an axis of positions to what a sequence has once."""
    once = only(operands, *PER_SEQUENCE)
    operands = operands | {name: jnp.expand_dims(x, earlier.ndim - 2) for name, x in once.items()}
    return operands | ({"earlier_tokens": earlier} if "output_tokens" in operands else {})


def _columns(draft_vocab: jax.Array, vocab: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each token's column in the draft or -1, which columns count, and which tokens have several.

    A column that names no token, or shares its token, is left out of the draft's distribution, and
    drafting it ends the draft. The text then still has the target's distribution.
    """
    none, numbers = (
        jnp.zeros((*draft_vocab.shape[:-1], vocab), jnp.int32),
        elementwise.token_indices(draft_vocab),
    )
    counts = edits.scattered(none, draft_vocab, jnp.ones_like(draft_vocab), "add")
    columns = edits.scattered(
        none, draft_vocab, jnp.broadcast_to(numbers, draft_vocab.shape), "add"
    )
    is_usable = (
        (draft_vocab >= 0) & (draft_vocab < vocab) & (elementwise.take(counts, draft_vocab) == 1)
    )
    return jnp.where(counts == 1, columns, -1), is_usable, counts > 1
