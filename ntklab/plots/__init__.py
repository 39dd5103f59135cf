"""Stored results as matplotlib figures."""
