"""Descriptions of networks and losses, as a config holds them. Nothing here imports JAX."""
