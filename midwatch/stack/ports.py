"""Ports on loopback."""

import random
import socket

LOOPBACK = "127.0.0.1"
# Below the range that the kernel hands to outgoing connections, one of which could otherwise take
# a part's port while the part restarts.
_RANGE = range(20000, 32000)


def is_free(port: int, host: str = LOOPBACK) -> bool:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError:
        return False
    return True


def free_port() -> int:
    return next(port for port in random.SystemRandom().sample(_RANGE, 1000) if is_free(port))


def port_of(address: str) -> int:
    return int(address.rpartition(":")[2])
