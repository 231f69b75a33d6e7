"""Linear operators, design matrices and factorizations."""
