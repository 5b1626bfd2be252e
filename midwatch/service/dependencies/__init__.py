"""Building environments, and showing them."""
