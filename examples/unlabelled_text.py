"""From two labeled and 300 unlabeled documents, the model learns weights for words that no labeled one contains."""

import numpy as np
import pandas as pd

import regdsl as rd

subjects = [["gasoline", "truck", "gallon", "vehicle", "engine"], ["vote", "election", "senate", "ballot", "party"]]
words = [word for subject in subjects for word in subject]


def count_words(documents):
    return pd.DataFrame([[document.count(word) for word in words] for document in documents], columns=words)


rng = np.random.default_rng(0)
U = count_words([list(rng.choice(subjects[k % 2], 4)) for k in range(300)])
X = count_words([["gasoline", "truck"], ["vote", "election"]])
y = ["cars", "politics"]
X_new = count_words([["gallon", "vehicle"], ["senate", "ballot"]])

plain = rd.fit(rd.parse("loss logistic\npenalty 0.1 * l2"), X, y)
aso = rd.fit(rd.parse("loss logistic\npenalty 0.1 * project(aso(U, 2))", U=U), X, y)
semantic = rd.fit(rd.parse("loss logistic\npenalty 0.1 * prior(semantic(U, topics=2))", U=U), X, y)

print("The probability of 'cars' for 'gallon vehicle' and for 'senate ballot':")
for name, fit in ("l2", plain), ("aso", aso), ("semantic", semantic):
    print(f"  {name:9}{fit.predict_proba(X_new)[:, 0].round(2)}")
print("Nearest to 'truck':", [word for word, _ in semantic.structure["word_correlation"].most_correlated("truck", 4)])
