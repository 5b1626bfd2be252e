"""Real jobs, in the real stack."""

import os
import shlex

from tests.support import eventually
from tests.support.stack import Stack
from tests.workspaces.folders import describe, make, read
from tests.workspaces.test_folders import ODD_NAMES

IN_PLACE = """
import mmap, os
before = os.stat("same")
with open("same", "r+b") as file:
    file.write(b"new")
os.utime("same", ns=(before.st_atime_ns, before.st_mtime_ns))
with open("mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
    mapped[:3] = b"new"
"""


def run(midwatch, script, *options, code=0):
    command = ["bash", "-eo", "pipefail", "-c", script]
    record = midwatch("run", "--approve", *options, "--", *command, json=True, code=None)
    assert record["exit_code"] == code, (record, midwatch("logs", record["id"]))
    return record


def test_what_real_tools_leave_works_in_the_next_run_and_after_a_pull(midwatch, tmp_path):
    files = midwatch.client.files
    here = make(tmp_path / "here", {name: os.fsencode(name) for name in ODD_NAMES})
    files.push(make(here, {"same": b"old", "mapped": b"old"}))
    first = run(
        midwatch,
        f"""
        python3 -c {shlex.quote(IN_PLACE)}
        git init -q repo; cd repo; echo 1 > f; git add f
        git -c user.name=n -c user.email=n@example.test commit -qm one; cd ..
        python3 -m venv --without-pip env
        sqlite3 db 'pragma journal_mode=wal; create table t(x); insert into t values (7)'
        printf '#!/bin/sh\\necho ran' > tool; chmod 755 tool; ln tool hard; mkfifo pipe
        ln -s /etc/passwd passwd; ln -s ../../x up
        mkdir -p cache/ro; touch -d @1234567890.123456789 cache/ro/stamp; chmod 555 cache/ro
        """,
    )
    assert first["files"]["rejected"] == [{"path": "pipe", "reason": "unsupported"}]
    assert (first["files"]["changed"], first["warnings"]) == (2, [])
    second = run(
        midwatch,
        """
        git -C repo fsck; git -C repo --no-optional-locks status --porcelain
        env/bin/python -c 'import sys; print(sys.prefix)'; sqlite3 db 'select x from t'
        ./hard; readlink passwd; stat -c %.9Y cache/ro/stamp; grep -x tool "$MIDWATCH_FILE_INDEX"
        """,
    )
    assert midwatch("logs", second["id"]).stdout.splitlines() == [
        "/workspace/env",
        "7",
        "ran",
        "/etc/passwd",
        "1234567890.123456789",
        "tool",
    ]
    assert second["version"] is None
    before = describe(here)
    files.pull(here)
    after = describe(here)
    assert [name for name in before if before[name] != after[name]] in (
        ["same", "mapped"],
        ["mapped", "same"],
    )
    assert after["same"][0] == after["mapped"][0] == b"new"
    assert (after["tool"][1] & 0o777, after["up"][0]) == (0o755, "../../x")
    assert after["cache/ro/stamp"][2] == 1_234_567_890_123_456_789


def test_a_job_cannot_harm_protected_files_and_a_failed_one_changes_nothing(midwatch, tmp_path):
    files = midwatch.client.files
    kept = {".env": b"A=1", "app/.env.production": b"B=2", ".ssh/id_ed25519": b"key"}
    files.push(make(tmp_path / "here", kept | {".env.example": b"A="}))
    record = run(
        midwatch,
        """
        for f in .env app/.env.production .ssh/id_ed25519; do
            for harm in "cp .env.example $f" "rm -f $f" "mv $f stolen" "ln -sf /etc/passwd $f"; do
                if $harm; then exit 9; fi
            done
        done
        rm -f stolen; mv app moved || true
        mkdir new; echo x > new/.ENV; echo A=2 > .env.example
        """,
    )
    assert {"path": "new/.ENV", "reason": "protected"} in record["files"]["rejected"]
    failed = run(
        midwatch,
        "! touch outside || exit 9; echo half > out/half; exit 1",
        "--write",
        "out/",
        code=1,
    )
    midwatch("files", "pull", "head")
    midwatch("files", "pull", "left", "--run", failed["id"])
    assert read(tmp_path / "head") == kept | {".env.example": b"A=2\n"}
    assert read(tmp_path / "left") == read(tmp_path / "head") | {"out/half": b"half\n"}


def test_live_sync_and_watch_join_a_local_folder_to_a_running_job(midwatch, tmp_path):
    files, here = midwatch.client.files, make(tmp_path / "here", {"old": b"0"})
    task = midwatch.task(
        sync="live",
        command="""
        rm old; mkdir out; echo ready > out/ready
        until [ -e in/question ]; do sleep 0.1; done
        tr a-z A-Z < in/question > out/answer
        until [ -e done ]; do sleep 0.1; done
        """,
    )
    files.push(here)
    with midwatch.start("files", "watch", "here") as watch:
        try:
            started = midwatch("run", task, "--detach", json=True)
            eventually((here / "out/ready").exists)
            make(here, {"in/question": b"hello"})
            eventually(lambda: read(here).get("out/answer") == b"HELLO")
            assert files.read("old") == b"0"
            make(here, {"done": b""})
            record = midwatch("wait", started["id"], json=True)
            eventually(lambda: not (here / "old").exists())
        finally:
            watch.terminate()
    assert record["files"] == {
        "added": 2,
        "changed": 0,
        "deleted": 1,
        "conflicts": [],
        "rejected": [],
    }


def test_a_restored_installation_keeps_working(dockerd, tmp_path):
    borrowed = {
        "docker_host": dockerd.docker_host,
        "base_image": dockerd.base_image,
        "pool_size": 0,
    }
    old, new = (
        Stack(make(tmp_path / name, {"data/a": b"1"}), **borrowed) for name in ("old", "new")
    )
    with old:
        old.cli("files", "push", "data")
        task = old.operator.task(command="cp a b", schedule="0 3 1 1 *", timezone="UTC")
        old.cli("rotate-key")
        old.cli("backup", tmp_path / "copy")
        assert "midwatch down" in old.cli("restore", tmp_path / "copy", code=1).stderr
    new.cli("restore", tmp_path / "copy", "--master-key", old.settings.master_key_path)
    with new:
        assert new.cli("run", task, json=True)["version"] == 2
        assert new.cli("files", "cat", "b").stdout == "1"

        async def scheduled(client):
            return [found.id async for found in await client.list_schedules()]

        eventually(lambda: any(task in id_ for id_ in new.ctx.temporal.call(scheduled)))
