"""CSV: its syntax, typed columns, and the detection of what the user did not say."""
