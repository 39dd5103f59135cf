"""A function f(params, x): its weights, its products with vectors, and its empirical kernel."""
