"""The current code opens a home that a release made, and restores that release's backup."""

import json
import tarfile
from contextlib import closing

import pytest
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError

from midwatch import Client
from tests.compatibility.sample import HOST, SECRET, ask
from tests.support import eventually
from tests.support.runs import has_workflow, workflow
from tests.support.stack import Stack
from tests.support.upstreams import Host

# These fields must still be there, but their values follow the clock or are prose.
MAY_CHANGE = {"next", "next_run", "next_run_local", "final", "in_words", "permissions", "flags"}


@pytest.fixture
def recorded(release):
    return json.loads((release / "answers.json").read_bytes())


@pytest.fixture
def sample(release, tmp_path_factory):
    """A folder with the release's `home`, its `backup`, and the `project` that it applied."""
    folder = tmp_path_factory.mktemp("sample")
    with tarfile.open(release / "sample.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def server(upstreams):
    """The host that the sample's secret and channel name."""
    with closing(Host(HOST, upstreams.authority)) as host:
        yield host.serve()


@pytest.fixture(params=["home", "backup"])
def opened(request, sample, dockerd, upstreams, server):
    """A stack on the sample home, or on a new home that was filled from the backup."""
    stack = Stack(
        sample / ("home" if request.param == "home" else "restored"),
        docker_host=dockerd.docker_host,
        base_image=dockerd.base_image,
        pool_size=0,
        egress_hosts={f"{HOST}:443": "{}:{}".format(*server.sockets[443].getsockname())},
        egress_ca_file=upstreams.authority.file,
    )
    if request.param == "backup":
        stack.home.mkdir()
        stack.cli("restore", sample / "backup", "--master-key", sample / "home/master.key")
    with stack:
        yield stack


def client_of(stack, recorded, tenant="default"):
    """A client with a key that the release made."""
    return Client(stack.status["api_url"], recorded["keys"][tenant])


def differences(old, new, place=""):
    """What `new` has lost of `old`. It may have more fields, and its lists more items."""
    if isinstance(old, dict) and isinstance(new, dict):
        for field, value in old.items():
            if field not in new:
                yield f"{place}.{field} is gone"
            elif field == "peak_storage_bytes" and new[field] > value:
                continue  # A later day's reading counts logs and skills too.
            elif field not in MAY_CHANGE:
                yield from differences(value, new[field], f"{place}.{field}")
    elif isinstance(old, list) and isinstance(new, list):
        rest = new
        for index, item in enumerate(old):
            found = [[*differences(item, other, f"{place}[{index}]")] for other in rest]
            if [] in found:
                rest = rest[found.index([]) + 1 :]
            else:
                yield from min(found, key=len, default=[f"{place}[{index}] is gone"])
    elif (type(old), old) != (type(new), new):
        yield f"{place} was {old!r}, and is {new!r}"


def test_every_recorded_answer_is_still_given(opened, recorded):
    lost = []
    for tenant, head in recorded["audit_heads"].items():
        with client_of(opened, recorded, tenant) as client:
            for asked in (a for a in recorded["answers"] if a["tenant"] == tenant):
                answer = ask(client, asked["call"], asked["arguments"])
                place = "{tenant}: {call}({arguments})".format_map(asked)
                lost += differences(asked["answer"], answer, place)
            assert client.audit.verify(head)["ok"]
        for area in ("audit", "files"):
            assert opened.cli(area, "verify", "--tenant", tenant, json=True)["ok"]
    for command in recorded["commands"]:
        gone = set(command["fields"]) - set(opened.cli(*command["words"], json=True))
        lost += [f"midwatch {command['words']}: {field} is gone" for field in gone]
    assert not lost, "\n".join(lost)


def test_tasks_secrets_channels_and_schedules_still_work(opened, recorded, sample, server):
    with client_of(opened, recorded) as client:
        assert client.runs.wait(client.runs.start("fetch")["id"])["status"] == "succeeded"
        assert server.requests[0].headers["Authorization"] == f"Bearer {SECRET}"

        client.channels.test("hook")
        assert server.requests[-1].target == "/hook"

        # The approved revision runs, and not the pending one.
        assert client.runs.wait(client.runs.start("broken")["id"])["exit_code"] == 3

        # The skill runs, and the task with `after` reads what it wrote.
        client.runs.wait(client.runs.start("report", {"TITLE": "Upgraded"})["id"])
        follower = client.runs.wait(client.runs.list(task="publish")[0]["id"])
        assert client.runs.logs(follower["id"]) == b"Upgraded\n"

        # The same task file gives the same digests, so it needs no new approval.
        digests = {task["name"]: task["digest"] for task in client.tasks.list()}
        applied = client.tasks.apply(sample / "project/midwatch.yaml")
        assert {task["name"]: task["digest"] for task in applied} == digests

    async def schedules(temporal):
        return [schedule.id async for schedule in await temporal.list_schedules()]

    eventually(lambda: opened.ctx.temporal.call(schedules) == ["midwatch:default:yearly"])


def test_the_workflow_of_the_waiting_run_still_responds(opened, recorded):
    run = recorded["waiting"]
    eventually(lambda: has_workflow(opened, run))  # A backup holds none, so the run gets a new one.
    described = workflow(opened, run, lambda handle: handle.describe())
    assert described.status is WorkflowExecutionStatus.RUNNING
    with client_of(opened, recorded) as client:
        assert client.runs.get(run["id"])["status"] == "queued"
        client.runs.cancel(run["id"])
        # In the release's home, the worker has to replay its history to get this far.
        with pytest.raises(WorkflowFailureError) as ended:
            workflow(opened, run, lambda handle: handle.result())
        assert ended.value.cause.type == "cancelled"
        assert client.runs.get(run["id"])["status"] == "cancelled"


@pytest.mark.parametrize("opened", ["home"], indirect=True)
def test_the_demo_passes(opened):
    assert opened.cli("demo", json=True)["status"] == "succeeded"
