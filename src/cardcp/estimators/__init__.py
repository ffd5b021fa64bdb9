"""The face for Python programs: arrays in, NumPy arrays out."""
