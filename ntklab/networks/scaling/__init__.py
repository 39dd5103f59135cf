"""muP and NTK scaling for a user's own model: the rule, its optimizers, and its check.

`traces` and `growth` find which axes of a model grow with its width, and `sums` where it sums over
them. From those, `rule` gives each array its factors. `trial` measures what a few steps then do at
the widths that `subject` chooses, and `check` judges that. `rescale` serves the user's own loop,
and `network` serves sweeps and `train`.
"""
