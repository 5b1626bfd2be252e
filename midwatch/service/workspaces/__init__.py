"""Versioned, encrypted files."""
