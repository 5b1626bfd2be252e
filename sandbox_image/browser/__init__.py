"""The recipe of the built-in `browser` image."""
