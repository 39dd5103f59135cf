"""Networks and losses as a config describes them, without a width. None imports JAX."""
