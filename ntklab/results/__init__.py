"""Summaries of a stored run, and the notes on it. Nothing here trains or predicts."""
