"""Logging of a whole job, which runs several Trainers, through Lightning's loggers."""
