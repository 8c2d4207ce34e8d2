"""What plain JAX does around the primitive: repeated draws, scores, losses and sharding."""
