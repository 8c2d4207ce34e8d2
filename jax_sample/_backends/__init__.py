"""The primitive, and the back ends that it is lowered to."""
