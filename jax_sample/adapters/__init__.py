"""jax_sample inside other libraries' loops: `gemma`, `keras_hub`, `maxtext` and `tunix`.

Import the one that you need. Nothing else in jax_sample imports those libraries.
"""
