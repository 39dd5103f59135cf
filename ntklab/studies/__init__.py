"""Which cells a run has, and what each computes: sweeps, curves, watches and recordings."""
