"""Tiers, quotas, the ledger and its export."""
