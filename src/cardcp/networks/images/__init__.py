"""The choices of `backbone` for images."""
