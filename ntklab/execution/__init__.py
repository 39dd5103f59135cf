"""Whether a cell fits where it is to run."""
