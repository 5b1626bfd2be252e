"""gVisor sandboxes, seen from the host."""
