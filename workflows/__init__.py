"""Deterministic Temporal code. It does no I/O, and its recorded histories must keep replaying."""
