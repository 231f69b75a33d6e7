"""Rewrites a problem, chooses a solver and certifies its result."""
