"""Arrays by the names that the table gives them."""

import jax

from .table import LOGITS_PARTS

Arrays = dict[str, jax.Array]


def only(operands: Arrays, *names: str) -> Arrays:
    return {name: array for name, array in operands.items() if name in names}


def without(operands: Arrays, *names: str) -> Arrays:
    return {name: array for name, array in operands.items() if name not in names}


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def parts_of_logits(prefix: str, operands: Arrays) -> Arrays:
    """One of a call's logits, under the names that they would have alone."""
    return {name: operands[prefix + name] for name in LOGITS_PARTS if prefix + name in operands}


def has_only(operands: Arrays, *names: str) -> bool:
    """A shortcut asks this, so that it turns down a new operand instead of mishandling it."""
    return operands.keys() <= set(names)
