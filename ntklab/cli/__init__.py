"""Flags, progress, messages and exit codes. No science."""
