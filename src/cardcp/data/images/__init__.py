"""Images: reading files, augmenting, batching, and the data sets."""
