"""Numba kernels. Importing one loads Numba, so solvers import them only when they run."""
