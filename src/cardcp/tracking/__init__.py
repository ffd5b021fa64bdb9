"""The choices of `logger`: where a job sends its curves and results while it runs."""
