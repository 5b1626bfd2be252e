"""Logs and metrics of the server's own processes."""
