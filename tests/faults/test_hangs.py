"""Parts of a real stack that hang, under SIGSTOP."""

import json
import signal

import httpx
import pytest

from tests.support import eventually, services
from tests.support.stack import Stack

DOWN, UP = "Midwatch cannot get work done", "Midwatch gets work done again"


@pytest.fixture
def own(second_dockerd, upstreams, tmp_path):
    settings = services.embedded(second_dockerd) | upstreams.settings
    with Stack(tmp_path, **settings, pool_size=0, stall_timeout="24s") as own:
        yield own
    second_dockerd.process.start()
    second_dockerd.process.wait_ready()


def test_a_part_that_hangs_is_named_notified_and_restarted(own, upstreams):
    def failing():
        reply = httpx.get(f"{own.status['api_url']}/readyz", timeout=30)
        return {name for name, state in reply.json().items() if state != "ok"}

    def doctor():
        return {check["part"] for check in own.cli("doctor", json=True, code=1) if not check["ok"]}

    def hang(*parts):
        return {part: own.kill(part, signal.SIGSTOP) for part in parts}

    def restarted(hung):
        return all(own.status["pids"][part] not in (None, pid) for part, pid in hung.items())

    def titles():
        return [json.loads(request.body)["title"] for request in phone.requests]

    phone = upstreams.host().serve()
    own.cli("channel", "add", "phone", input=f"jsons://{phone.name}")
    others = {part: pid for part, pid in own.status["pids"].items() if part != "docker"}

    hung = hang("docker")
    assert "sandboxes" in doctor()
    eventually(lambda: failing() == {"workers"})
    assert "No host can start a sandbox." in own.cli("overnight").stdout
    eventually(lambda: restarted(hung), timeout=120)
    eventually(lambda: titles() == [DOWN, UP], timeout=120)
    assert others.items() < own.status["pids"].items()

    hung = hang("s3", "temporal")
    assert {"s3", "temporal"} <= doctor()
    assert {"s3", "temporal"} <= failing()
    hung |= hang("worker")
    eventually(lambda: titles() == [DOWN, UP, DOWN], timeout=120)
    hung |= hang("api")
    eventually(lambda: restarted(hung), timeout=120)
    eventually(lambda: titles() == [DOWN, UP, DOWN, UP], timeout=180)
    own.up()
    assert own.cli("run", "--approve", "--", "echo", "hello").stdout == "hello\n"
    assert "Work was held up" in own.cli("overnight").stdout
