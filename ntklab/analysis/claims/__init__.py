"""Verdicts: whether networks are lazy, how wide is wide enough, and which rate is best."""
