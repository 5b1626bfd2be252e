"""Paths, trees, versions and merging."""
