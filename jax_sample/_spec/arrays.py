"""Arrays by the names that the table gives them."""

import jax

Arrays = dict[str, jax.Array]


def only(operands: Arrays, *names: str) -> Arrays:
    return {name: array for name, array in operands.items() if name in names}


def without(operands: Arrays, *names: str) -> Arrays:
    return {name: array for name, array in operands.items() if name not in names}


def has_only(operands: Arrays, *names: str) -> bool:
    """A shortcut asks this, so that it turns down a new operand instead of mishandling it."""
    return operands.keys() <= set(names)
