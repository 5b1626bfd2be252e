"""Keeping each task's Temporal Schedule in step with the database."""
