"""The SQL records, which are the authority on every run."""
