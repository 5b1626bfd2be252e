"""Runs that start on an event: a webhook request, or a change of files."""
