"""The results that are pytrees and not tuples, so that they can gain fields."""

import dataclasses
import itertools
from typing import Any, ClassVar, TypeVar

import jax

from .._spec.arrays import Arrays
from .._spec.table import RESULTS, TOP_RESULTS

Class = TypeVar("Class", bound=type)


class WithLists:
    """With a `top_n` of 0 the two lists are empty, and are not leaves of the pytree.

    Before jax 0.12, `lax.map` with a `batch_size` fails on an empty array.
    """

    _shaped_like: ClassVar[str]  # The field that has the lists' shape, but for their last axis.

    def __post_init__(self) -> None:
        for name in TOP_RESULTS:
            if vars(self)[name] is None:
                del vars(self)[name]

    def __getattr__(self, name: str) -> jax.Array:
        if name in TOP_RESULTS and hasattr(like := getattr(self, self._shaped_like), "astype"):
            return empty_lists(like)[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def empty_lists(like: jax.Array) -> Arrays:
    """They are sharded as `like` is."""
    return {name: like[..., None][..., :0].astype(RESULTS[name].dtype) for name in TOP_RESULTS}


def lists_or_none(results: Arrays) -> dict[str, Any]:
    return {name: results.get(name) for name in TOP_RESULTS}


def registered(cls: Class) -> Class:
    """Makes a dataclass a pytree that `jax.export` can store. New fields must go last."""
    names = [field.name for field in dataclasses.fields(cls)]

    def flatten(result: Any) -> tuple[Any, tuple[()]]:
        return [(jax.tree_util.GetAttrKey(name), vars(result).get(name)) for name in names], ()

    def unflatten(_: Any, children: Any) -> Any:
        # A stored program has no children for the fields that came after it.
        return cls(**dict(itertools.zip_longest(names, children)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jax_sample.{cls.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: (),
    )
    return cls
