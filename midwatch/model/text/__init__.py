"""Showing and comparing untrusted text."""
