"""Bring a model of plain JAX, Flax or stax into one form, and refuse one that cannot work."""
