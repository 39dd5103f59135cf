"""The analytic and empirical NTK, kernel regression and kernel dynamics."""
