"""The steps of one attempt, on the host that has its sandbox."""
