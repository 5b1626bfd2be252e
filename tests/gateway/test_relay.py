"""The guest's copying between the job and the gateway."""

import socket
import threading
from contextlib import ExitStack

import pytest

from midwatch.sandbox_image.network.pipes import Poller, join
from tests.gateway.guest import TIMEOUT, read_all


@pytest.fixture
def ends():
    """The job's socket and the gateway's, with a relay between them."""
    poller, done = Poller(), threading.Event()

    def relay():
        while not done.is_set():
            poller.poll(0.01)

    with ExitStack() as sockets:
        job, near, far, gateway = map(
            sockets.enter_context, socket.socketpair() + socket.socketpair()
        )
        for sock, timeout in ((job, TIMEOUT), (near, 0), (far, 0), (gateway, TIMEOUT)):
            sock.settimeout(timeout)
        join(poller, near, far, b"hello ")
        thread = threading.Thread(target=relay)
        thread.start()
        yield job, gateway
        done.set()
        thread.join()


def test_more_than_the_buffers_hold_passes_in_order_and_each_way_ends_by_itself(ends):
    job, gateway = ends
    content = b"".join(b"%07d," % number for number in range(500_000))
    sender = threading.Thread(target=lambda: (job.sendall(content), job.shutdown(socket.SHUT_WR)))
    sender.start()
    assert read_all(gateway) == b"hello " + content
    sender.join()
    gateway.sendall(b"thanks")
    gateway.close()
    assert read_all(job) == b"thanks"


def test_a_refusal_arrives_though_the_gateway_has_stopped_reading(ends):
    job, gateway = ends
    assert gateway.recv(6) == b"hello "
    gateway.shutdown(socket.SHUT_RD)
    job.sendall(b"the rest of an upload")
    gateway.sendall(b"403")
    gateway.close()
    assert read_all(job) == b"403"
