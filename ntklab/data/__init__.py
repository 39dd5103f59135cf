"""Sphere tasks, digits and users' files."""
