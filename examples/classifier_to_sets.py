"""From someone else's classifier to sets that hold the true class for 95% of new rows."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import train_test_split

from cardcp import ConformalClassifier

X, y = load_digits(return_X_y=True)
X_train, X, y_train, y = train_test_split(X, y, train_size=150, random_state=0)
X_held_out, X_new, y_held_out, y_new = train_test_split(X, y, test_size=0.5, random_state=0)
theirs = LinearDiscriminantAnalysis().fit(X_train, y_train)

sets = ConformalClassifier(alpha=0.05).calibrate(theirs.decision_function(X_held_out), y_held_out)

members = sets.predict_set(theirs.decision_function(X_new))
for row in members.sum(1).argsort()[[0, -2, -1]]:
    print(f"{sets.classes_[members[row]]}; the truth is {y_new[row]}")
coverage = members[np.arange(len(y_new)), y_new].mean()
print(f"Coverage: {coverage:.1%}, with mean size {members.sum(1).mean():.2f}")
