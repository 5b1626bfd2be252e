"""Applying, reviewing and approving tasks."""
