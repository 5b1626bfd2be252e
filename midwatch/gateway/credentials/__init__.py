"""Adds real credentials to requests and scrubs them from replies, so no job holds one."""
