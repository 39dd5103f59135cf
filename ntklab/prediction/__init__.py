"""Predict a run's errors, as means over training sets, from networks as narrow as will do.

There are two things to predict. The linear twin keeps a network's initial kernel, so formulas and
simulations give its errors: each way to do that is a `Forecaster`, listed in `registry`. The
network itself is measured: `pilots` trains real networks, as narrow as will do, and `routes` turns
them into an answer. `simulation` takes the means of both, and `search` finds the examples needed.
"""
