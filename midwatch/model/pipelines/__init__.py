"""Pipelines: the graph that `after` makes, logical times, and backfills."""
