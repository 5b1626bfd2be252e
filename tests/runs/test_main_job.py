"""The main job, end to end, on a real tree of files."""

import filecmp
import os
import secrets
import shutil
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.runs import containers_of, workflow

REPORT = """\
import json, os, pathlib, subprocess, sys, urllib.request

sources = sorted(pathlib.Path(".").rglob("*.py"))
lines = sum(len(path.read_bytes().splitlines()) for path in sources)
request = urllib.request.Request(
    sys.argv[1] + "/v1/summaries",
    json.dumps({"files": len(sources)}).encode(),
    {"Authorization": "Bearer " + os.environ["SUMMARY_KEY"]},
)
summary = urllib.request.urlopen(request).read().decode()
pathlib.Path("out").mkdir()
report = f"{len(sources)} files, {lines} lines: {summary}"
pathlib.Path("out/nightly-findings.md").write_text(report)

print(subprocess.run(["dmesg"], capture_output=True, text=True).stdout.splitlines()[0])
# All that the job can read of what was put into its sandbox, for the test to search.
print(os.environ, open("/proc/self/environ").read())
subprocess.run("find /run /tmp /skill /midwatch /etc ~ -type f -readable -size -1024k "
               "-exec cat {} + 2>/dev/null", shell=True)
print("\\ntoken", open(os.environ["MIDWATCH_TOKEN_FILE"]).read())
"""


@pytest.fixture(scope="module")
def night(stack, upstreams, tmp_path_factory):
    folder = tmp_path_factory.mktemp("main-job")
    left_out = shutil.ignore_patterns("site-packages", "test", "tests", "__pycache__", "config-*")
    tree = shutil.copytree(sysconfig.get_path("stdlib"), folder / "tree", ignore=left_out)
    (folder / "report").mkdir()
    (folder / "report" / "report.py").write_text(REPORT)
    key, host = "live-" + secrets.token_hex(20), upstreams.host().serve(lambda _: "all is well")

    midwatch = stack.new_tenant(folder)
    midwatch("files", "push", tree, "-w", "library")
    midwatch("secret", "set", "SUMMARY_KEY", "--host", host.name, input=key)
    midwatch.task(
        "survey",
        skill="./report",
        command=["python3", "-I", "-u", "/skill/report.py", host.url],
        workspace="library",
        allow=[host.name],
        secrets=["SUMMARY_KEY"],
    )
    usage_before = midwatch("usage", json=True)
    record = midwatch("run", "survey", json=True, code=None)
    log = midwatch("logs", record["id"], text=False).stdout
    assert record["status"] == "succeeded", log[-2000:]
    yield SimpleNamespace(**locals())
    midwatch.close()


def files_in(folder):
    names = {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}
    return {name for name in names if not name.startswith(".midwatch/")}


def test_the_job_runs_on_the_kernel_of_gvisor(night):
    assert b"Starting gVisor" in night.log


def test_the_upstream_gets_the_real_key_and_the_sandbox_never_does(night):
    [request] = night.host.requests
    assert request.headers["Authorization"] == f"Bearer {night.key}"
    assert b"SUMMARY_KEY" in night.log
    assert night.key.encode() not in night.log
    assert night.record["egress"] == {"allowed": 1, "denied": 0}


def test_the_head_is_the_tree_plus_the_report_and_the_old_version_still_pulls(night):
    original = files_in(night.tree)
    sources = [night.tree / name for name in original if name.endswith(".py")]
    lines = sum(len(path.read_bytes().splitlines()) for path in sources)
    assert len(sources) > 400
    for version, extra in ((2, {"out/nightly-findings.md"}), (1, set())):
        pulled = night.folder / f"version-{version}"
        night.midwatch("files", "pull", pulled, "-w", "library", "--version", version)
        assert files_in(pulled) == original | extra
        assert filecmp.cmpfiles(night.tree, pulled, original, shallow=False)[1:] == ([], [])
    report = (night.folder / "version-2/out/nightly-findings.md").read_text()
    assert report == f"{len(sources)} files, {lines} lines: all is well"
    assert (night.record["version"], night.record["files"]["added"]) == (2, 1)


def test_usage_rises_by_one_and_the_container_is_gone(night, stack):
    [usage] = night.midwatch("usage", json=True)
    assert usage["runs"] == sum(row["runs"] for row in night.usage_before) + 1
    assert usage["sandbox_seconds"] == night.record["usage"]["sandbox_seconds"]
    assert containers_of(stack, night.record["id"]) == []


def test_the_history_has_the_eight_steps_each_with_a_summary(night, stack):
    history = workflow(stack, night.record, lambda handle: handle.fetch_history())
    steps = [e for e in history.events if e.HasField("activity_task_scheduled_event_attributes")]
    names = [e.activity_task_scheduled_event_attributes.activity_type.name for e in steps]
    assert names == [
        "admit",
        "provision",
        "sync_in",
        "issue_token",
        "execute",
        "sync_out",
        "destroy",
        "settle",
    ]
    assert all(event.user_metadata.summary.data for event in steps)
    assert workflow(stack, night.record, lambda handle: handle.result()) == night.record


def test_neither_key_nor_token_is_in_the_history_the_database_or_any_log(night, stack):
    token = night.log.rsplit(b"token ", 1)[1].strip()
    assert token.count(b".") == 2
    history = workflow(stack, night.record, lambda handle: handle.fetch_history())
    stored = b"".join(event.SerializeToString() for event in history.events)
    assert b"token [token]" in stored
    folders = stack.status["data_dirs"]
    for folder in (folders["records"], folders["temporal"], stack.home / "logs"):
        assert files_in(folder)
        stored += b"".join(Path(folder, name).read_bytes() for name in files_in(folder))
    stored += stack.log("docker").encode()
    assert night.key.encode() not in stored
    assert token.rsplit(b".", 1)[1] not in stored


def test_the_bucket_shows_no_name_content_or_secret(night, stack):
    telltales = [
        night.key.encode(),
        b"nightly-findings",
        b"argparse.py",
        b"class ArgumentParser",
        b"all is well",
        b"/v1/summaries",  # In the skill.
        b"Starting gVisor",  # In the log.
    ]
    size = 0
    for parent, _, names in os.walk(stack.status["data_dirs"]["s3"]):
        for path in (Path(parent, name) for name in names if ".minio.sys/tmp" not in parent):
            content = bytes(path) + path.read_bytes()
            size += len(content)
            assert [telltale for telltale in telltales if telltale in content] == [], path
    assert size > 1_000_000
