"""Functions at their full accuracy. By default, older TPUs err by thousands of last places."""

import functools

import jax

exp = functools.partial(jax.lax.exp, accuracy=jax.lax.AccuracyMode.HIGHEST)
log = functools.partial(jax.lax.log, accuracy=jax.lax.AccuracyMode.HIGHEST)
tanh = functools.partial(jax.lax.tanh, accuracy=jax.lax.AccuracyMode.HIGHEST)
