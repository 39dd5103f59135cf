"""The routes to the network's own errors. Each rests on pilots, which are narrow networks.

`choice.ROUTES` lists them.
"""
