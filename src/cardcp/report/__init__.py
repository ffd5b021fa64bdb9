"""What a person reads: the table, the sentences and the HTML page."""
