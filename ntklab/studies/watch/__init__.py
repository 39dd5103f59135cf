"""`Watch`: the laziness of a network that trains in the user's own loop."""
