"""Records each way through the workflows: `python -m tests.replay.record RELEASE [SCENE...]`."""

import gzip
import json
import re
import shutil
import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain
from pathlib import Path

from temporalio.client import ScheduleBackfill

from midwatch.model.schedules.backups import SCHEDULE_ID
from midwatch.sandbox.engine import connect
from midwatch.service.schedules.temporal_schedules import describe
from tests.support import eventually, services
from tests.support.registries import wheel
from tests.support.runs import containers_of, printed, workflow
from tests.support.stack import Stack

# Both tell of the machine that recorded them.
_WORKER = re.compile(r'"\d+@[^"]*"')
_STACK_TRACE = re.compile(r'"stackTrace": "(?:[^"\\]|\\.)*"')


def scenes(stack, midwatch):
    """Each name with its run. The tenant has one slot, so the runs after the first wait for it."""
    client = midwatch.client

    def start(at=None, **keys):
        return client.runs.start(midwatch.task(**keys), at=at)

    steered = start(command="echo up; sleep 900")
    printed(client, steered["id"], "up")
    filling = start(command="for n in {1..30}; do echo $n > $n; done")
    dropped = start(command="true")
    eventually(lambda: workflow(stack, dropped, lambda h: h.describe()).history_length > 8)
    client.runs.cancel(dropped["id"])
    for name, typed in (("pause", None), ("restrict", {"deny": "a.test"}), ("resume", None)):
        workflow(stack, steered, lambda h, name=name, typed=typed: h.execute_update(name, typed))
    workflow(stack, steered, lambda handle: handle.cancel())
    yield from {"steered": steered, "waited": filling, "cancelled-waiting": dropped}.items()

    yield "succeeded", start(command="echo done")
    yield "refused", start(command="true", secrets=["NOT_SET"])
    yield "at", start(command="true", at=datetime.now(UTC) + timedelta(seconds=2))
    yield "retried", start(command="false", retries=1)

    gated = start(command="rm *")
    eventually(lambda: client.gates.list() and not containers_of(stack, gated["id"]))
    eventually(
        lambda: (
            not workflow(stack, gated, lambda h: h.describe()).raw_description.pending_activities
        )
    )
    workflow(stack, gated, lambda handle: handle.execute_update("decide", "allow"))
    yield "bulk-delete", gated

    lost = start(command='echo up; [ "$MIDWATCH_ATTEMPT" = 2 ] || sleep 900')
    printed(client, lost["id"], "up")
    with connect(stack.settings) as docker:
        docker.kill(containers_of(stack, lost["id"])[0]["Id"])
    yield "lost", lost

    task = midwatch.task(command="true", schedule="0 3 1 1 *", timezone="UTC")
    alarm = f"midwatch:{midwatch.tenant}:{task}"
    stack.ctx.temporal.call(lambda temporal: temporal.get_schedule_handle(alarm).trigger())
    yield "alarm", eventually(lambda: client.runs.list(task=task))[0]

    follower = midwatch.task(command="true", after=task)
    day = ScheduleBackfill(datetime(2023, 12, 31, tzinfo=UTC), datetime(2024, 1, 2, tzinfo=UTC))
    stack.ctx.temporal.call(lambda temporal: temporal.get_schedule_handle(alarm).backfill(day))
    yield "follower", eventually(lambda: client.runs.list(task=follower))[0]
    yield "backfill", client.runs.list(task=task)[0]

    reviewed = start(command="date > date", gates={"commit": "ask"})
    client.gates.allow(eventually(client.gates.list)[0]["id"])
    yield "commit-gate", reviewed
    yield "nothing-to-do", start(command="exit 99", skip_on_exit=99)


def backups(stack):
    """The first regular backup, and one that fails."""

    async def latest(temporal):
        started = (await temporal.get_schedule_handle(SCHEDULE_ID).describe()).info.recent_actions
        return started and {"workflow_id": started[-1].action.workflow_id}

    eventually(lambda: stack.ctx.temporal.call(partial(describe, name=SCHEDULE_ID)))
    yield "backup", (first := eventually(lambda: stack.ctx.temporal.call(latest)))
    shutil.rmtree(stack.settings.backup_to)
    time.sleep(1)  # A workflow's id has its time in whole seconds.
    stack.ctx.temporal.call(lambda temporal: temporal.get_schedule_handle(SCHEDULE_ID).trigger())
    eventually(lambda: stack.ctx.temporal.call(latest) != first)
    yield "backup-failed", stack.ctx.temporal.call(latest)


def builds(midwatch):
    """Two builds from a wheel in the skill, the second of which is damaged."""
    name, content = wheel("recorded", "1.0")
    (midwatch.folder / "skill").mkdir()
    for scene, data in (("build", content), ("build-failed", b"damaged")):
        (midwatch.folder / "skill" / name).write_bytes(data)
        keys = {"skill": "skill", "dependencies": {"python": ["--no-index", f"./{name}"]}}
        yield (
            scene,
            midwatch.client.dependencies.wait(midwatch.task(command="true", **keys))["build"],
        )


def main(release, *only):
    folder = Path(__file__).with_name("histories") / release
    folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as home,
        services.dockerd() as dockerd,
        Stack(Path(home), backup_to=f"{home}/backup", **services.embedded(dockerd)) as stack,
        closing(stack.new_tenant(Path(home), tier="free")) as midwatch,
    ):
        wanted = set(only)
        for name, record in chain(backups(stack), builds(midwatch), scenes(stack, midwatch)):
            eventually(lambda r=record: workflow(stack, r, lambda h: h.describe()).close_time)
            if not only or name in only:
                history = workflow(stack, record, lambda handle: handle.fetch_history())
                save(history.to_json_dict(), folder / f"{name}.json.gz")
            wanted.discard(name)
            if only and not wanted:
                return


def save(history, path):
    text = _WORKER.sub('"worker"', _STACK_TRACE.sub('"stackTrace": ""', json.dumps(history)))
    with open(path, "xb") as file:
        file.write(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
