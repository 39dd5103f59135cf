"""`python -m ntklab` is the `ntklab` command."""

from ntklab.cli.main import main

main()
