"""Sends messages through Apprise, in a subprocess.

A channel's URL is a tenant's input to some two hundred plugins, which follow redirects, read
files and can be slow. So they run where they can be confined and killed, with none of the
server's variables or keys.
"""

import os
import ssl
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import certifi
import msgspec

from midwatch.model.errors import Unavailable
from midwatch.service.notifications.sender.messages import (
    SEND_TIMEOUT_SECONDS,
    Envelope,
    SendResult,
)

_START_TIMEOUT_SECONDS = 60
_IN_MEMORY = "/dev/shm"  # So that an alert about a full disk can be sent.


def send_all(envelopes: Sequence[Envelope], ca_file: Path | None) -> list[SendResult]:
    """Send the envelopes concurrently, and return a result for each."""
    parent = _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else None
    with TemporaryDirectory(prefix="midwatch-sender-", dir=parent) as folder:
        bundle = Path(folder, "ca.pem")
        trusted = [ssl.get_default_verify_paths().cafile or certifi.where(), ca_file]
        bundle.write_bytes(b"\n".join(Path(file).read_bytes() for file in trusted if file))
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", __name__],
                input=msgspec.json.encode(envelopes),
                capture_output=True,
                cwd=folder,
                env={
                    "HOME": folder,
                    "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),  # Python may need it.
                    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, sys.path))),
                    "REQUESTS_CA_BUNDLE": str(bundle),
                    "SSL_CERT_FILE": str(bundle),
                },
                timeout=_START_TIMEOUT_SECONDS + SEND_TIMEOUT_SECONDS,
                check=True,
            )
        except subprocess.SubprocessError as error:
            raise Unavailable(
                "The process that sends notifications failed; check the server's installation."
            ) from error
    return msgspec.json.decode(done.stdout, type=list[SendResult])
