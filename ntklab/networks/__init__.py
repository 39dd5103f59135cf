"""From the description of a network to the network itself, at one width."""
