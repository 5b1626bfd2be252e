"""Declared packages, and the environments that installing them gives."""
