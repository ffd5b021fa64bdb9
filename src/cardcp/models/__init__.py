"""The choices of `model`. Each trains its own stages, and predicts a `Prediction`.

Lightning is imported inside `fit`, so that a saved model opens and predicts without it.
"""
