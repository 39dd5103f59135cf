"""Exponent fits and verdicts on stored results."""
