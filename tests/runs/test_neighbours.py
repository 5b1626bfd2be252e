"""One tenant can neither slow nor overcharge another."""

import pytest

from midwatch.model.errors import SandboxLost
from midwatch.model.units import MiB
from midwatch.sandbox.types import Exited, Output
from midwatch.service.attempts.event_reader import EventReader
from tests.support.runs import printed
from tests.support.waiting import eventually


def test_a_bill_is_the_jobs_own_time_however_late_it_is_written(stack, midwatch):
    client = midwatch.client
    run = client.runs.start(midwatch.task(command="echo 1; sleep 1; echo 2; sleep 1"))["id"]
    printed(client, run, "1")
    with stack.ctx.db.write("a long transaction"):
        began = stack.ctx.now()
        eventually(lambda: (stack.ctx.now() - began).total_seconds() > 8)
    record = client.runs.wait(run)
    assert record["status"] == "succeeded"
    assert 2 <= float(record["usage"]["sandbox_seconds"]) < 8


def test_events_that_are_read_ahead_keep_their_order_and_their_error():
    def events():
        yield from (Output(1, b"x" * MiB, n) for n in range(40))
        yield Exited(0)
        raise SandboxLost

    reader, seen = EventReader(lambda: "then"), []
    with pytest.raises(SandboxLost):
        seen.extend(reader.read_ahead(events()))
    assert [event.end_offset for event in seen[:-1]] == [*range(40)]
    assert (seen[-1], reader.exited_at) == (Exited(0), "then")
