"""NumPy ↔ torch, JAX and Paddle."""
