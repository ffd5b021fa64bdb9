# Only the run's own logs/<stage>.csv, which is written with every logger.
