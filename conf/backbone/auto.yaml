# The model chooses, by the data.
