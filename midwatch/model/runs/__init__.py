"""A run's states, and the rules for placing, retrying and ending it."""
