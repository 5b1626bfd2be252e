"""The typed client of the HTTP API."""

from copy import copy
from typing import Self

from midwatch.client import login
from midwatch.client.audit import Audit
from midwatch.client.backfills import Backfills
from midwatch.client.channels import Channels
from midwatch.client.connection import Connection
from midwatch.client.console import Console
from midwatch.client.dependencies import Dependencies
from midwatch.client.egress import Egress
from midwatch.client.files import Files
from midwatch.client.gates import Gates
from midwatch.client.images import Images
from midwatch.client.review import Reviews
from midwatch.client.runs import Runs
from midwatch.client.schedules import Schedules
from midwatch.client.secrets import Secrets
from midwatch.client.tasks import Tasks
from midwatch.client.tenants import Keys, Tenants
from midwatch.client.tries import Tries
from midwatch.client.usage import Usage
from midwatch.model.names import OWN_TENANT


class Client:
    """A connection to a Midwatch server.

    `url` and `key` default to `MIDWATCH_URL` and `MIDWATCH_API_KEY`, then to what `midwatch up` or
    `midwatch login` saved. `tenant` defaults to the key's own, or to `default` for an operator.
    """

    def __init__(
        self, url: str | None = None, key: str | None = None, *, tenant: str | None = None
    ) -> None:
        self._use(Connection(*login.resolve(url, key), tenant or OWN_TENANT))

    def for_tenant(self, name: str) -> Self:
        """A client for another tenant that shares this one's key and connections."""
        connection, other = copy(self._connection), copy(self)
        connection.tenant = name
        other._use(connection)
        return other

    def close(self) -> None:
        self._connection.http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _use(self, connection: Connection) -> None:
        self._connection = connection
        self.tasks = Tasks(connection)
        self.dependencies = Dependencies(connection)
        self.images = Images(connection)
        self.reviews = Reviews(connection)
        self.runs = Runs(connection)
        self.backfills = Backfills(connection)
        self.tries = Tries(connection)
        self.gates = Gates(connection)
        self.egress = Egress(connection)
        self.schedules = Schedules(connection)
        self.channels = Channels(connection)
        self.files = Files(connection)
        self.secrets = Secrets(connection)
        self.audit = Audit(connection)
        self.tenants = Tenants(connection)
        self.keys = Keys(connection)
        self.usage = Usage(connection)
        self.console = Console(connection)
