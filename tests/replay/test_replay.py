"""A run that an earlier release began must go on under this one.

If a change to a workflow fails here, guard it with `workflow.patched`. Never record anew or remove
a history that a release has shipped; `python -m tests.replay.record NAME` adds to them.
"""

import asyncio
import gzip
import json
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer
from temporalio.workflow import NondeterminismError

from midwatch.workflows.backup import BackUp
from midwatch.workflows.build_environment import BuildEnvironment
from midwatch.workflows.run_task import RunTask

HISTORIES = sorted(Path(__file__).with_name("histories").glob("*/*.json.gz"))


def replay(text):
    """In Temporal's sandbox, which fails a workflow that reads a clock, a file or chance."""
    # Debug mode lifts the limit of 2 s on a task, which one garbage collection here can exceed.
    replayer = Replayer(workflows=[RunTask, BackUp, BuildEnvironment], debug_mode=True)
    return asyncio.run(
        replayer.replay_workflow(WorkflowHistory.from_json("recorded", json.loads(text)))
    )


@pytest.mark.parametrize("path", HISTORIES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_recorded_history_replays(path):
    assert replay(gzip.decompress(path.read_bytes())).replay_failure is None


def test_a_history_with_other_steps_does_not():
    [plain] = [path for path in HISTORIES if path.match("0.1/succeeded.*")]
    with pytest.raises(NondeterminismError):
        replay(gzip.decompress(plain.read_bytes()).replace(b'"sync_in"', b'"copy_in"'))
