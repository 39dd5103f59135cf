"""Helpers that know no science: checks of values, notes, and loading a user's code."""
