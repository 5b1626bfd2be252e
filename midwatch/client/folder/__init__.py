"""Keeping a folder on the client's own disk in step with a workspace."""
