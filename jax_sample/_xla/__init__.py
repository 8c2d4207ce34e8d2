"""The "xla" implementation: the rule in plain JAX, for any platform and for a split vocabulary."""
