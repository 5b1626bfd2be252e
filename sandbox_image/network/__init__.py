"""The sandbox's side of the network: synthetic DNS addresses, and a relay to the gateway.

None of this is trusted. It only lets clients that know nothing of a proxy reach the gateway.
"""

from .relay import Network, start

__all__ = ["Network", "start"]
