"""Steps of the rule in plain JAX, which the layers above share."""
