"""A PyTorch module as a JAX function, through torchax. Only `convert` imports without PyTorch."""
