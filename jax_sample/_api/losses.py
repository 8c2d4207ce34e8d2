"""`sum_loss`: a trainer's whole loss, in three matmuls."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._plan import losses
from .._plan.sliced_heads import SlicedHeads
from .._spec.arrays import Arrays, only, prefixed, without
from .._spec.request import Request, Shape
from .._spec.table import HEAD, PENALTIES
from .arguments import checks
from .arguments.call import Call
from .arguments.convert import sending_settings_of, to_operands
from .arguments.fields import Penalties
from .logits import Logits


def sum_loss(
    loss: Callable[..., Any],
    *arguments: Any,
    where: ArrayLike | None = None,
    has_aux: bool = False,
) -> Any:
    """The float32 sum of `loss` over the rows, whose logits never exist whole.

    Under `jax.grad`, each slice of the rows makes its gradients while its logits are at hand. So a
    trained head takes three matmuls, a frozen one two, and a teacher's one. Gradients reach every
    float in the arguments, and every float that `loss` closes over.

    Args:
        loss: takes the arguments for some of the rows, along one leading axis, and returns one
            float a row. It must treat each row by itself. A `Logits` comes with its product made.
        arguments: first a `Logits` or an array of logits, whose batch is the call's. Each other is
            a `Logits`, None, or a pytree of arrays whose leading axes are that batch, full or 1.
        where: booleans of the batch's shape. A row that is False may hold anything, and costs no
            matmul.
        has_aux: `loss` returns `(losses, aux)`, where `aux` is a pytree of arrays with a row axis.

    Returns:
        The sum, or `(sum, aux)`. Those arrays have the batch's shape, with 0 in the skipped rows.
        They are for logging, and a gradient through them is an error.
    """
    if not callable(loss) or not arguments:
        raise TypeError(
            "sum_loss takes a loss function, and then the logits and its other arguments"
        )
    checks.choice("has_aux", has_aux, (False, True))
    batch = Call.of(arguments[0], None, "arguments[0]").request.batch
    arrays: Arrays = {}
    requests: dict[str, Request] = {}
    rebuilds = []
    for at, argument in enumerate(arguments):
        take_apart = _logits_parts if at == 0 or isinstance(argument, Logits) else _leaves
        parts, request, rebuild = take_apart(f"arguments[{at}]", argument, batch)
        arrays |= prefixed(f"{at}.", parts)
        requests |= {f"{at}.": request} if request else {}
        rebuilds.append((f"{at}.", [*without(parts, *HEAD)], rebuild))
    if where is not None:
        arrays |= to_operands({"where": checks.where(where, batch)}, len(batch))
    aux_trees = []

    def of_slice(own: Arrays, rows: Shape) -> Arrays:
        given = [
            make({n: own[prefix + n] for n in names}, rows) for prefix, names, make in rebuilds
        ]
        found, aux = _checked(loss(*given), rows, has_aux)
        leaves, tree = jax.tree.flatten(aux)
        aux_trees.append(tree)
        return {losses.LOSSES: found} | {f"aux {at}": leaf for at, leaf in enumerate(leaves)}

    whole = frozenset(prefix + name for prefix in requests for name in HEAD)
    total, aux = losses.solve(SlicedHeads(of_slice, batch, requests, whole), arrays)
    if not has_aux:
        return total
    return total, jax.tree.unflatten(aux_trees[-1], [aux[f"aux {at}"] for at in range(len(aux))])


# An argument's arrays, its request if it is logits, and what makes it again from some of their
# rows.
_Parts = tuple[Arrays, Request | None, Callable[[Arrays, Shape], Any]]


def _logits_parts(name: str, given: Any, batch: Shape) -> _Parts:
    call = Call.of(given, None, name)
    if not checks.broadcasts(call.request.batch, batch):
        raise ValueError(
            f"{name} has the batch shape {call.request.batch}; each axis must be 1 or that of the "
            f"first argument's, {batch}"
        )

    def rebuild(parts: Arrays, _: Shape) -> Any:
        if not isinstance(given, Logits):
            return parts["logits"]
        history = only(parts, "output_tokens", "prompt_tokens", *PENALTIES)
        return Logits(
            parts["logits"],
            vocab_size=given.vocab_size,
            soft_cap=given.soft_cap,
            allowed=parts.get("allowed"),
            bias=(parts["bias_tokens"], parts["bias_values"]) if "bias_tokens" in parts else None,
            penalties=Penalties(**history) if history else None,
        )

    with sending_settings_of(call):
        return to_operands(call.inputs, len(batch)), call.request, rebuild


def _leaves(name: str, given: Any, batch: Shape) -> _Parts:
    paths, tree = jax.tree.flatten_with_path(given)
    parts: Arrays = {}
    for path, leaf in paths:
        own = name + jax.tree_util.keystr(path)
        array = checks.as_array(own, leaf)
        if array.ndim == 0 and getattr(array.dtype, "kind", "") not in ("O", "U", "S"):
            array = array.reshape((1,) * len(batch))
        if not checks.broadcasts(array.shape[: len(batch)], batch):
            raise ValueError(
                f"{own} is {checks.describe(leaf)}; its leading axes must be the batch {batch}, "
                "each full or 1. What is not per row, the loss can close over"
            )
        parts[f"leaf {len(parts)}"] = jnp.asarray(array)

    def rebuild(parts: Arrays, rows: Shape) -> Any:
        return jax.tree.unflatten(
            tree, [jnp.broadcast_to(x, rows + x.shape[1:]) for x in parts.values()]
        )

    return parts, None, rebuild


def _checked(returned: Any, rows: Shape, has_aux: bool) -> tuple[jax.Array, Any]:
    if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise TypeError(f"loss returned {checks.describe(returned)}; has_aux needs (losses, aux)")
    found, aux = returned if has_aux else (returned, None)
    is_floats = isinstance(found, jax.Array) and jnp.issubdtype(found.dtype, jnp.floating)
    if not is_floats or found.shape != rows:
        advice = ". To return more, pass has_aux=True" if isinstance(found, tuple) else ""
        raise ValueError(
            f"loss returned {checks.describe(found)} for {rows[0]} rows; it must return one float "
            f"a row, and sum_loss adds them up{advice}"
        )
    for path, leaf in jax.tree.leaves_with_path(aux):
        if not isinstance(leaf, jax.Array) or leaf.shape[:1] != rows:
            raise ValueError(
                f"loss returned aux{jax.tree_util.keystr(path)} as {checks.describe(leaf)} for "
                f"{rows[0]} rows; each must be an array with a leading axis of rows"
            )
    return found.astype(jnp.float32), aux
