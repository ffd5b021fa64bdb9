"""The scikit-learn estimators, the calibrators and `load`: arrays in, NumPy arrays out."""
