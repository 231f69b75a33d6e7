"""Primal-dual interior-point methods: one for piecewise linear losses, and one for banded problems."""
