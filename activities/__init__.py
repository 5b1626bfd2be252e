"""Temporal activities. Each is a thin adapter to a use case in midwatch.service."""
