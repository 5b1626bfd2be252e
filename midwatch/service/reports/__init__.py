"""Read-only summaries of runs and tasks."""
