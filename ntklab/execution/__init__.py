"""Where cells are computed, and whether they fit there. No science."""
