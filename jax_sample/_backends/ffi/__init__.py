"""The native implementations, "fused" and "cub", as calls of XLA's foreign function interface."""
