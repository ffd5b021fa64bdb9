"""Scores, thresholds, and the sets and intervals they give. Tensors in, tensors out."""
