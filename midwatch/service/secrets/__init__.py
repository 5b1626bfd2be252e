"""Storing secrets, and giving them to the gateway."""
