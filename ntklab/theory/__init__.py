"""Spectra and learning curves, in NumPy and SciPy alone."""
