"""Figures that judge a prediction, as pure functions."""
