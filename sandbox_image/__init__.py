"""The sandbox's image, and the guest agent that runs in it on the standard library alone."""
