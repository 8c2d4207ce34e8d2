"""What jax_sample is timed against. Each library is optional, and is imported where used."""
