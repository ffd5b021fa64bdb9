"""From a data frame to intervals that hold the truth for 90% of new rows."""

from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

from cardcp import CARDRegressor

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X, X_new, y, y_new = train_test_split(X, y, test_size=0.25, random_state=0)
X_train, X_held_out, y_train, y_held_out = train_test_split(X, y, test_size=0.3, random_state=0)

model = CARDRegressor(random_state=0).fit(X_train, y_train)
model.calibrate(X_held_out, y_held_out, alpha=0.1)

intervals = model.predict_interval(X_new)
for (lower, upper), truth in zip(intervals[:3], y_new, strict=False):
    print(f"{lower:4.0f} to {upper:4.0f}; the truth is {truth:.0f}")
length = (intervals[:, 1] - intervals[:, 0]).mean()
print(f"Coverage: {model.covers(X_new, y_new).mean():.1%}, with mean length {length:.0f}")
