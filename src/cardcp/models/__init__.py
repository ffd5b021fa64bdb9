"""Whole models: each trains its stages and hands over a prediction.

Lightning is imported inside `fit`, so that a saved model opens and predicts without it.
"""
