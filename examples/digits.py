"""Learns handwritten digits from ten examples of each, and tests on all the others."""

from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import regdsl as rd

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, train_size=100, stratify=y, random_state=0)

fit = rd.fit(rd.read(Path(__file__).with_name("digits.reg")), X_train, y_train)
print(fit)
print(f"\nheld-out accuracy: {fit.score(X_test, y_test):.3f} on {len(y_test):,} digits")
