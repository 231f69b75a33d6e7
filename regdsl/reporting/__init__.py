"""Presents fits as text, plots and HTML."""
