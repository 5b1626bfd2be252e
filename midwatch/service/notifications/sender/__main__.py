"""The sender process: envelopes on stdin, results on stdout, and a fork for each delivery."""

import os
import signal
import sys
from typing import BinaryIO

import msgspec
from apprise.plugins import N_MGR

from midwatch.service.notifications.sender.messages import (
    SEND_TIMEOUT_SECONDS,
    Envelope,
    SendResult,
)
from midwatch.service.notifications.sender.sending import send


def main() -> None:
    envelopes = msgspec.json.decode(sys.stdin.buffer.read(), type=list[Envelope])
    len(N_MGR)  # Loads the plugins: once, and not in every fork.
    deliveries = [_start(envelope) for envelope in envelopes]
    sys.stdout.buffer.write(msgspec.json.encode([_finish(*delivery) for delivery in deliveries]))


def _start(envelope: Envelope) -> tuple[int, BinaryIO]:
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        return child, os.fdopen(reader, "rb")
    try:
        signal.alarm(SEND_TIMEOUT_SECONDS)
        os.write(writer, msgspec.json.encode(send(envelope)))
    finally:
        os._exit(0)


def _finish(child: int, pipe: BinaryIO) -> SendResult:
    with pipe:
        output = pipe.read()
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGALRM:
        return SendResult(
            error=f"the service did not finish answering within {SEND_TIMEOUT_SECONDS} seconds"
        )
    if not output:
        return SendResult(error="Apprise failed on it")
    return msgspec.json.decode(output, type=SendResult)


if __name__ == "__main__":
    main()
