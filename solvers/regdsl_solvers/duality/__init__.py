"""Duality gaps, feasibility, identifiability and λ_max."""
