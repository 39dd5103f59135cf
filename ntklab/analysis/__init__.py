"""What a stored run shows: its summaries, notes and verdicts. Nothing here trains."""
