"""jax_sample inside other libraries' loops: `gemma`, `keras_hub`, `maxtext` and `tunix`.

Import the one that you need. Nothing else in jax_sample imports those libraries. In their loops a
bad row gives token 0.

`transformers.Sampler` is for a loop of your own. It samples as a model's generation_config.json
says, and gives -1 for a bad row, as the rest of jax_sample does.
"""
