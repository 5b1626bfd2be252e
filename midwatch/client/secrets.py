"""The client's calls on secrets."""

import builtins
import os
from collections.abc import Iterable
from pathlib import Path

from midwatch.client.connection import Namespace
from midwatch.model.names import check_variable
from midwatch.model.secrets.types import Imported, SecretInfo, TaskInventory
from midwatch.model.text.escape import decode_file


class Secrets(Namespace):
    def set(
        self,
        name: str,
        value: str,
        *,
        hosts: Iterable[str] = (),
        kind: str | None = None,
        places: Iterable[str] = (),
        header: str | None = None,
        hash: str | None = None,
        prefix: str | None = None,
        issuer: str | None = None,
        subject: str | None = None,
        shared: bool = False,
        any_route: bool = False,
    ) -> SecretInfo:
        """Set or replace a secret. Omitted options are kept, or inferred from name and value."""
        secret = {
            "value": value,
            "hosts": list(hosts),
            "kind": kind,
            "places": list(places),
            "header": header,
            "hash": hash,
            "prefix": prefix,
            "issuer": issuer,
            "subject": subject,
            "shared": shared,
            "any_route": any_route,
        }
        info: SecretInfo = self._call("PUT", "secrets", check_variable(name), json=secret)
        return info

    def list(self) -> builtins.list[SecretInfo]:
        return [*self._pages("secrets")]

    def remove(self, name: str, *, shared: bool = False) -> None:
        self._call("DELETE", "secrets", check_variable(name), params={"shared": shared})

    def import_file(
        self, path: str | os.PathLike[str], *, hosts: Iterable[str] = (), only: Iterable[str] = ()
    ) -> Imported:
        """Set the secrets of a `.env`, all or none. `hosts` is for those with no default host."""
        name = os.fsencode(path).decode(errors="replace")
        text = decode_file(Path(path).read_bytes(), name)
        file = {"name": name, "text": text, "hosts": [*hosts], "only": [*only]}
        imported: Imported = self._call("POST", "secrets", json=file)
        return imported

    def inventory(self) -> builtins.list[TaskInventory]:
        """What each task could use, and the real credentials that it could read."""
        return [*self._pages("inventory")]
