"""Model providers, their request formats and their prices."""
