"""Sweeps, learning curves and predictions: which cells a run has, and what a cell computes."""
