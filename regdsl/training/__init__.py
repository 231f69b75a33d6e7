"""Compiles a spec on data, fits it and cross-validates it."""
