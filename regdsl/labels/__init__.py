"""Logical rules between labels: propagation, consistency checks and constrained decoding."""
