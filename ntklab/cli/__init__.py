"""Flags, progress, messages and exit codes. No science."""

import os

# After each product, OpenBLAS's threads spin for a while, on cores that XLA's threads need. It
# reads this when NumPy is first imported, which is why it stands here.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
