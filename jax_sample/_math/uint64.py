"""Unsigned 64-bit integers as pairs of 32-bit arrays, since JAX has none by default."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Uint64(NamedTuple):
    """Arithmetic wraps. Sums, searches and indices are along the last axis."""

    high: jax.Array
    low: jax.Array

    @classmethod
    def product(cls, a: jax.Array, b: jax.Array) -> "Uint64":
        """The high word comes from 16-bit halves, because XLA cannot partition `lax.mulhi`."""
        a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
        middle = a_high * b_low + (a_low * b_low >> 16)
        carry = (middle & 0xFFFF) + a_low * b_high >> 16
        return cls(a_high * b_high + (middle >> 16) + carry, a * b)

    @classmethod
    def of(cls, low: jax.Array) -> "Uint64":
        return cls(jnp.zeros_like(low, jnp.uint32), low.astype(jnp.uint32))

    @classmethod
    def of_float(cls, value: jax.Array) -> "Uint64":
        """From a float32 whose whole part becomes the high word. `as_float` is the inverse."""
        high = jnp.floor(value)
        return cls(high.astype(jnp.uint32), ((value - high) * 2.0**32).astype(jnp.uint32))

    def as_float(self) -> jax.Array:
        return self.high.astype(jnp.float32) + self.low.astype(jnp.float32) * 2.0**-32

    def negated_where(self, condition: Any) -> "Uint64":
        negative = Uint64(~self.high, ~self.low).plus(Uint64.of(jnp.ones_like(self.low)))
        return Uint64(*(jnp.where(condition, a, b) for a, b in zip(negative, self, strict=True)))

    def plus(self, other: "Uint64") -> "Uint64":
        low = self.low + other.low
        return Uint64(self.high + other.high + (low < other.low).astype(jnp.uint32), low)

    def times_fraction(self, fraction: "Uint64") -> "Uint64":
        """`self * fraction / 2^64`, too small by less than 3."""
        result = Uint64.product(self.high, fraction.high)
        for a, b in ((self.high, fraction.low), (self.low, fraction.high)):
            result = result.plus(Uint64.of(Uint64.product(a, b).high))
        return result

    def at_most(self, other: "Uint64") -> jax.Array:
        return (self.high < other.high) | ((self.high == other.high) & (self.low <= other.low))

    def sum(self) -> "Uint64":
        """For up to 2^16 terms, whose low words are summed in halves that cannot overflow."""
        high, middle, low = (
            words.sum(-1, dtype=jnp.uint32)
            for words in (self.high, self.low >> 16, self.low & 0xFFFF)
        )
        return Uint64(high + (middle >> 16), middle << 16).plus(Uint64.of(low))

    def running_sums(self) -> "Uint64":
        # The low word has wrapped wherever its running sum is less than the term just added.
        low = jnp.cumsum(self.low, -1, dtype=jnp.uint32)
        carries = (low < self.low).astype(jnp.uint32)
        return Uint64(jnp.cumsum(self.high + carries, -1, dtype=jnp.uint32), low)

    def take(self, positions: jax.Array) -> "Uint64":
        return Uint64(*(jnp.take_along_axis(words, positions, -1, mode="clip") for words in self))

    def count_up_to(self, limits: "Uint64") -> jax.Array:
        """How many of these ascending numbers are at most each limit, by binary search."""
        length, halves = self.low.shape[-1], []
        while length > 1:
            halves.append(length // 2)
            length -= length // 2

        # The search ends on the last number that is at most the limit, or else on the first.
        def try_half(last: jax.Array, half: jax.Array) -> tuple[jax.Array, None]:
            return jnp.where(self.take(last + half).at_most(limits), last + half, last), None

        first_fits = Uint64(self.high[..., :1], self.low[..., :1]).at_most(limits)
        start = jnp.zeros_like(first_fits, jnp.int32)

        def search(unroll: int) -> jax.Array:
            return jax.lax.scan(try_half, start, jnp.array(halves, jnp.int32), unroll=unroll)[0]

        # On a GPU each turn of the loop is a launch, and more steps in one are slow to compile. On
        # a CPU, unrolled steps run slower.
        last = jax.lax.platform_dependent(cuda=lambda: search(5), default=lambda: search(1))
        return jnp.where(first_fits, last + 1, 0)
