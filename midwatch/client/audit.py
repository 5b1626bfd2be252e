"""The client's calls for this area."""

from midwatch.client.connection import Namespace


class Audit(Namespace):
    pass
