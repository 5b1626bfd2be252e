"""Moving a run's files between its workspace and its sandbox."""
