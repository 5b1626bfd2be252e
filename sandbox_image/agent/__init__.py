"""The guest agent: process 1 and root inside gVisor, and the host's only way in."""
