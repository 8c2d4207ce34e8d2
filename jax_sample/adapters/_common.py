"""What all the adapters do alike."""

import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from .. import filter_logits


def valid_tokens(tokens: jax.Array) -> jax.Array:
    """Replaces a bad row's -1, which these loops would read as the vocabulary's last token.

    Token 0 is what their own samplers give for a row of NaN, or of -inf.
    """
    return jnp.maximum(tokens, 0)


def check_settings(**settings: Any) -> None:
    """Raises the sampler's own error now, before the library spends minutes loading a model."""
    row = jax.ShapeDtypeStruct((2,), jnp.float32)
    jax.eval_shape(functools.partial(filter_logits, **settings), row)


def library_function(module: ModuleType, name: str) -> Any:
    if not hasattr(module, name):
        raise RuntimeError(
            f"{module.__name__} has no {name}, so the adapter does not fit this version of the "
            "library. jax_sample's docs/adapters.md names the version that it is tested with"
        )
    return getattr(module, name)


def replace_functions(places: dict[ModuleType, dict[str, Any]]) -> None:
    """Puts each function into a library's module under its name: all of them, or none."""
    for module, functions in places.items():
        for name in functions:
            library_function(module, name)
    for module, functions in places.items():
        vars(module).update(functions)
    jax.clear_caches()  # A program that was traced before would keep the library's functions.
