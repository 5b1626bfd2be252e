"""Pipeline runs as a whole: reading, resuming and backfilling them."""
