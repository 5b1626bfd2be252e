"""Tiers, quotas, usage and the ledger's events."""
