"""The "xla" implementation: the rule in plain JAX, for any platform."""
