"""Removing what is older than a tier keeps."""
