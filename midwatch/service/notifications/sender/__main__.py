"""The courier's process: parcels on stdin, receipts on stdout, and a fork for each delivery."""

import os
import signal
import sys
from typing import BinaryIO

import msgspec
from apprise.plugins import N_MGR

from midwatch.service.notifications.sender.messages import PATIENCE, Envelope, SendResult
from midwatch.service.notifications.sender.sending import send


def main() -> None:
    parcels = msgspec.json.decode(sys.stdin.buffer.read(), type=list[Envelope])
    len(N_MGR)  # Loads the plugins: once, and not in every fork.
    deliveries = [_start(parcel) for parcel in parcels]
    sys.stdout.buffer.write(msgspec.json.encode([_finish(*delivery) for delivery in deliveries]))


def _start(parcel: Envelope) -> tuple[int, BinaryIO]:
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        return child, os.fdopen(reader, "rb")
    try:
        signal.alarm(PATIENCE)
        os.write(writer, msgspec.json.encode(send(parcel)))
    finally:
        os._exit(0)


def _finish(child: int, pipe: BinaryIO) -> SendResult:
    with pipe:
        receipt = pipe.read()
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGALRM:
        return SendResult(error=f"the service did not finish answering within {PATIENCE} seconds")
    if not receipt:
        return SendResult(error="Apprise failed on it")
    return msgspec.json.decode(receipt, type=SendResult)


if __name__ == "__main__":
    main()
