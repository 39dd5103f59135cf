"""The commands, a file for each: what it calls, and what it prints.

`cli.arguments` makes a command's flags from its function's signature and docstring. Each imports
what it needs only when it runs, so that --help loads neither JAX nor matplotlib.
"""
