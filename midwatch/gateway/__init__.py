"""The egress proxy, which is a sandbox's only route to the network."""
