"""Turns the fields that bias or ban tokens into one `bias`, given the text so far."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ._config import Settings, Tokens


def checked(name: str, value: Any, batch: tuple[int, ...]) -> Any:
    """A list of tokens as an array of integers. None is an empty one."""
    if isinstance(value, jax.Array):
        tokens: Any = value
    else:
        try:
            tokens = np.asarray([] if value is None else value)
        except ValueError:
            raise ValueError(f"{name} has rows of different lengths; pad them with -1") from None
    if tokens.shape[-1:] == (0,):
        tokens = tokens.astype(np.int32)  # An empty list has no type of its own.
    if not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {tokens.dtype}; it must hold integers")
    rows = tokens.shape[:-1]
    fits = len(rows) == len(batch) and all(a in (1, b) for a, b in zip(rows, batch, strict=True))
    if not tokens.ndim or (rows and not fits):
        raise ValueError(
            f"{name} has shape {tokens.shape}; it must have one axis, or one after the axes of the "
            f"batch {batch}, each full or 1"
        )
    return tokens


def for_each_row(lists: Iterable[ArrayLike], like: jax.Array) -> list[jax.Array]:
    """Gives the lists the batch axes of `like`, and one sharding with it under explicit axes.

    Otherwise they cannot be joined, and XLA may gather the logits to match a replicated list.
    """
    arrays = [jax.lax.broadcast_to_rank(jnp.asarray(x, jnp.int32), like.ndim) for x in lists]
    # XLA folds these to 0. `zeros_like` would lose the sharding where no mesh is set.
    zeros = sum(0 * (x > 0).sum(-1, jnp.int32, keepdims=True) for x in (like, *arrays))
    return [x + zeros for x in arrays]


def bias(
    settings: Settings, prompt: jax.Array, output: jax.Array
) -> tuple[jax.Array, np.ndarray] | None:
    """The pair for `Logits`, or None. An entry that does not apply to a row has token -1 there."""
    given, written = ((x >= 0).sum(-1, jnp.int32, keepdims=True) for x in (prompt, output))

    def add(tokens: Any, applies: Any, values: ArrayLike = -np.inf) -> None:
        (tokens,) = for_each_row([tokens], like=output)
        entries.append((jnp.where(applies, tokens, -1), np.full(tokens.shape[-1], values)))

    entries: list[tuple[jax.Array, np.ndarray]] = []
    sequences, amounts = zip(*settings.biases, strict=True) if settings.biases else ((), ())
    longest = max(1, settings.no_repeat_ngram_size, *map(len, sequences))
    text = _right_aligned(jnp.concatenate([prompt, output], -1), longest)
    if sequences:
        applies = _ends_with(text, [sequence[:-1] for sequence in sequences])
        add([sequence[-1] for sequence in sequences], applies, np.array(amounts))
    if settings.no_repeat_ngram_size:
        add(*_ngram_endings(text, settings.no_repeat_ngram_size))
    if settings.eos_tokens and (settings.min_length or settings.min_new_tokens):
        is_short = (given + written < settings.min_length) | (written < settings.min_new_tokens)
        add(settings.eos_tokens, is_short)
    if settings.begin_suppress_tokens:
        add(settings.begin_suppress_tokens, written == 0)
    if not entries:
        return None
    tokens, values = zip(*entries, strict=True)
    return jnp.concatenate(tokens, -1), np.concatenate(values)


def _right_aligned(text: jax.Array, least_length: int) -> jax.Array:
    """Moves the padding to the front. The program drops this unless a field reads the order."""
    _, text = jax.lax.sort((text >= 0, text), num_keys=1, is_stable=True)
    missing = max(least_length - text.shape[-1], 0)
    return jnp.pad(text, [(0, 0)] * (text.ndim - 1) + [(missing, 0)], constant_values=-1)


def _ends_with(text: jax.Array, prefixes: list[Tokens]) -> Any:
    """Booleans `[..., len(prefixes)]`."""
    width = max(map(len, prefixes))
    if not width:
        return True
    padded = np.array([(-1,) * (width - len(prefix)) + prefix for prefix in prefixes], np.int32)
    table = jax.lax.broadcast_to_rank(padded, text.ndim + 1)
    return ((table < 0) | (table == text[..., None, -width:])).all(-1)


def _ngram_endings(text: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The last token of each n-gram in the text, and whether the text now ends with its others."""
    count = text.shape[-1] - size + 1
    matches = text[..., :count] >= 0
    for offset in range(size - 1):
        matches &= text[..., offset : offset + count] == text[..., count + offset, None]
    return text[..., size - 1 :], matches
