"""Time series: from a long table to windows of a past and the horizon that follows it."""
