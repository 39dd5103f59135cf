"""Read a population's responses, trial by trial, for `ntklab kernel`."""
