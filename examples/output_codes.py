"""Predicts all seven segments of a digit's display from its handwriting, with and without an output code.

Only ten of the 128 sets of segments are digits. Independent classifiers do not know that, and a code learns it.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import regdsl as rd

DIGIT_SEGMENTS = ["abcdef", "bc", "abdeg", "abcdg", "bcfg", "acdfg", "acdefg", "abc", "abcdefg", "abcdfg"]

images, digits = load_digits(return_X_y=True)
segments = np.array([[name in active for name in "abcdefg"] for active in DIGIT_SEGMENTS])[digits]
X, X_test, Y, Y_test = train_test_split(images / 16, segments, train_size=300, random_state=0)

independent = rd.parse("loss logistic\npenalty l2")
specs = {
    "independent": independent,
    "cca": independent.output(rd.ecoc(rd.cca, 7)),
    "predictable": independent.output(rd.ecoc(rd.predictable, 14)),
}
for name, spec in specs.items():
    print(f"{name:12} subset accuracy {rd.fit(spec, X, Y).score(X_test, Y_test):.1%}")
