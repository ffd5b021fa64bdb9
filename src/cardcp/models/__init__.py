"""Whole models: each trains its stages and hands over a prediction."""
