"""Parsing and validating a task file."""
