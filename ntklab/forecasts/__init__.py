"""Answers: the errors that a run should have, by formulas that a simulation has checked."""
