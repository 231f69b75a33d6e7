"""Compares the solvers on total variation over small images. Prints the table and writes solvers.png."""

from sklearn.datasets import load_digits

import regdsl as rd

X, digit = load_digits(return_X_y=True)
rows = (digit == 3) | (digit == 8)
spec = rd.parse("""
    loss logistic
    penalty 0.005 * compress(grid(8, 8), l1) + 0.005 * l1
""")

comparison = rd.compare(spec, X[rows] / 16, digit[rows], time_limit=2)
print(comparison)
comparison.plot().savefig("solvers.png", dpi=150)
