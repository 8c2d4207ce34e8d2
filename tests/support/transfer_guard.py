"""`pytest --transfer-guard`: every public call runs where any implicit transfer is an error.

The tests build their inputs in NumPy. Where the guard objects to those, as it should, they are sent
explicitly and the call is made again. Settings stay as they were given.
"""

import functools
import inspect

import jax
import numpy as np

import jax_sample

SETTINGS = {"temperature", "top_k", "top_p", "min_p", "random_val"}
PENALTIES = {"repetition", "presence", "frequency"}
LISTS = {"tokens", "draft_tokens", "draft_vocab", "parents", "where"}


def install():
    for name in jax_sample.__all__:
        if inspect.isfunction(function := getattr(jax_sample, name)):
            setattr(jax_sample, name, guarded(function))


def guarded(function):
    @functools.wraps(function)
    def call(*arguments, **options):
        with jax.transfer_guard("disallow"):
            try:
                return function(*arguments, **options)
            except jax.errors.JaxRuntimeError as error:
                if "Disallowed" not in str(error):
                    raise
        bound = inspect.signature(function).bind(*arguments, **options)
        given = bound.arguments
        for name in given.keys() - SETTINGS - PENALTIES:
            if name == "arguments":
                given[name] = jax.tree.map(
                    lambda x: x if isinstance(x, str) else jax.device_put(x), given[name]
                )
            elif isinstance(given[name], jax_sample.Logits):
                given[name] = jax.device_put(given[name])
            elif isinstance(given[name], np.ndarray | np.generic) or (
                name in LISTS and given[name] is not None
            ):
                given[name] = jax.device_put(jax.numpy.asarray(given[name]))
        with jax.transfer_guard("disallow"):
            return function(*bound.args, **bound.kwargs)

    return call
