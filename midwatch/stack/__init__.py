"""The embedded stack: installing, starting, watching and stopping its parts."""
