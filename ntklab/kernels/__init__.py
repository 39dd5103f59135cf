"""Kernels at infinite width, their spectra, and kernel regression."""
