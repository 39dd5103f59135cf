"""The run folder, and the placing of cells on devices and clusters. No science."""
