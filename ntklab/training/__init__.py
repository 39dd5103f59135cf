"""The compiled training loop, its probes and its twins."""
