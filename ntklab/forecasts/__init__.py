"""Ways to predict a run without training it: formulas, checked by simulating the kernel learner.

The kernel learner is a model that keeps a network's initial kernel; see `learner.KernelLearner`.
`registry` lists the ways to predict, and each is a `Forecaster` in a file of its own.
"""
