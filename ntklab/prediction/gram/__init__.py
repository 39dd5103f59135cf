"""Predict the errors of a learner that has any given Gram matrix, on random splits of it."""
