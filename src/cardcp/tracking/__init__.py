"""What a job, which has several Trainers, adds to Lightning's loggers."""
