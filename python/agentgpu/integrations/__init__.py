"""Adapters that run the agents of other frameworks as flows. Each module needs its framework installed."""
