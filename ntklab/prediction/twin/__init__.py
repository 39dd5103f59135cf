"""Predict the linear twin's errors from its kernel: by a formula, checked by simulation."""
