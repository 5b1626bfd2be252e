"""The confinement's decisions, with a fake resolver. No connection is made."""

import os
import socket

import pytest

from midwatch.service.notifications.sender.confinement import Confinement


def answers(*addresses):
    return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, 443)) for address in addresses]


def test_each_resolution_is_checked_and_only_checked_addresses_are_allowed(monkeypatch):
    replies = [answers("10.0.0.7", "93.184.216.34"), answers("10.0.0.7")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: replies.pop(0))
    confinement = Confinement({})
    assert confinement.resolve("hook.test", 443) == answers("93.184.216.34")
    confinement.check("socket.connect", (None, ("93.184.216.34", 443)))
    with pytest.raises(PermissionError, match="not a public address"):
        confinement.resolve("hook.test", 443)
    for address in [("10.0.0.7", 443), ("93.184.216.34", 22), ("hook.test", 443), "some.sock"]:
        with pytest.raises(PermissionError, match="not checked"):
            confinement.check("socket.connect", (None, address))


def test_nothing_but_code_is_read_and_nothing_is_written_or_started(tmp_path):
    confinement = Confinement({})
    confinement.check("open", (socket.__file__, "r", os.O_RDONLY))
    for event, args in [
        ("open", (str(tmp_path / "master.key"), "r", os.O_RDONLY)),
        ("open", (str(tmp_path / "new.py"), "w", os.O_WRONLY)),
        ("subprocess.Popen", ("true", ["true"], None, None)),
    ]:
        with pytest.raises(PermissionError):
            confinement.check(event, args)
