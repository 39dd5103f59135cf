"""The description of a network, and the finite network that it describes."""
