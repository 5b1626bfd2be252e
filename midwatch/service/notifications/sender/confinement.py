"""Confines this process to the addresses that the gateway would accept, and to no local file.

The checks sit below every library, at the resolver and the socket. So they hold for a redirect,
for a host named in a URL's options, and for a name that resolves differently the second time.
"""

import os
import socket
import sys
import zoneinfo
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from midwatch.model.errors import Invalid
from midwatch.model.network.addresses import Endpoint, is_public
from midwatch.model.network.hostnames import normal_host

_SENDING = frozenset({"socket.connect", "socket.sendto", "socket.sendmsg"})
_SPAWNING = frozenset({"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn"})
_CODE = (".py", ".pyc")


def not_public(host: str) -> str:
    return (
        f"{host} is not a public address, and the operator has not mapped it in "
        "MIDWATCH_EGRESS_HOSTS"
    )


class Confinement:
    def __init__(self, mapped: Mapping[Endpoint, Endpoint]) -> None:
        self._mapped = mapped
        self._resolve = socket.getaddrinfo
        self._checked: set[Endpoint] = set()
        self._readable = [Path.cwd(), *map(Path, zoneinfo.TZPATH)]
        self.refusal: str | None = None

    def install(self) -> None:
        """Install the checks. They stay until the process exits."""
        socket.getaddrinfo = self.resolve  # type: ignore[assignment]
        sys.addaudithook(self.check)

    def resolve(self, host: str, port: int, *args: Any, **options: Any) -> list[Any]:
        try:
            name = normal_host(host)
        except Invalid:
            raise self._refuse("it leads to something that is not a host name") from None
        if target := self._mapped.get((name, port)):
            found = list(self._resolve(*target, *args, **options))
        else:
            answers = self._resolve(name, port, *args, **options)
            found = [answer for answer in answers if is_public(str(answer[4][0]))]
        if not found:
            raise self._refuse(not_public(f"{name}:{port}"))
        self._checked.update((str(answer[4][0]), int(answer[4][1])) for answer in found)
        return found

    def check(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _SENDING and args[1] is not None and args[1][:2] not in self._checked:
            raise self._refuse("it leads to an address that was not checked")
        if event in _SPAWNING:
            raise PermissionError("A channel may not start a program.")
        if event == "open" and not self._may_open(args[0], args[2]):
            raise PermissionError("A channel may not open the server's files.")

    def _may_open(self, file: str | bytes | int, flags: int) -> bool:
        if isinstance(file, int):
            return True
        if flags & (os.O_WRONLY | os.O_RDWR):
            return False
        path = Path(os.path.abspath(os.fsdecode(file)))
        return path.suffix in _CODE or any(map(path.is_relative_to, self._readable))

    def _refuse(self, why: str) -> PermissionError:
        self.refusal = why
        return PermissionError(why)
