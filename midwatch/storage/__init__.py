"""Encrypted, packed and versioned files in an S3 bucket."""
