"""The client's calls for this area."""

from midwatch.client.connection import Namespace


class Tenants(Namespace):
    pass


class Keys(Namespace):
    pass
