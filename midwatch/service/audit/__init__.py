"""Writing, reading and verifying the audit log."""
