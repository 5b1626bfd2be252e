"""Environments as runs need them: asking for a build, and using its result on a host."""
