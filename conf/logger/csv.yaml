_target_: cardcp.tracking.csv_files.CSVTracker
