"""Tenants, their API keys and their console sessions."""
