"""Solves risk(Z) + Σ gₖ(Z·Aₖᵀ), with a certificate. Arrays only: this package has never heard of specs."""
