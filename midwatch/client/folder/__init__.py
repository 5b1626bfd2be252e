"""Keeping a folder on the client's own disk in sync with a workspace."""
