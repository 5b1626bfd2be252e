"""What a reviewer sees of a revision."""
