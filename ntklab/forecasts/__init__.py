"""Ways to predict a run without training it: formulas, checked by simulating the kernel learner.

`registry` lists them, and each is a `Forecaster` in a file of its own.
"""
