"""Kinds of secret, their placeholders and leak detection."""
