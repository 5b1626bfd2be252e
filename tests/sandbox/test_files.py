"""Files into and out of a real sandbox."""

import random
from contextlib import closing

import pytest

from midwatch.model.files.entry import Entry, Kind
from midwatch.sandbox.types import FileChanged, Unsupported
from tests.sandbox.jobs import MTIME, contents, file, folder, follow, link, run, sha256, start

ODD_NAMES = [b"a b", b"new\nline", b"-rf", "é".encode(), "e\u0301".encode(), b"\xff\xfe"]


def test_a_tree_comes_back_as_it_went_in(sandbox):
    large = random.Random(1).randbytes(3_000_000)
    tree = [
        folder(b"bin", 0o555),
        file(b"bin/run", b"#!/bin/sh\n", 0o755),
        folder(b"empty", 0o700),
        file(b"large", large, 0o666),
        file(b"locked", b"secret", 0o000),
        link(b"passwd", b"/etc/passwd"),
        link(b"up", b"../../x"),
        *(file(name, name) for name in ODD_NAMES),
    ]
    sandbox.send_files("workspace", [file(b"large", b"an earlier try"), link(b"empty", b"/etc")])
    sandbox.send_files("workspace", tree)
    assert set(sandbox.list_files()) == {entry for entry, _ in tree}
    assert contents(sandbox) == {e.path: b"".join(c) for e, c in tree if e.kind is Kind.FILE}

    # A link is never followed, and a file that was not read to its end does not spoil the next.
    files = sandbox.read_files([b"large", b"passwd", b"missing", b"bin", b"locked"])
    assert next(files)[0].path == b"large"
    assert [(entry.path, *chunks) for entry, chunks in files] == [(b"locked", b"secret")]


def test_every_change_is_seen_and_what_cannot_be_stored_is_reported(sandbox):
    sandbox.send_files("workspace", [file(b"same", b"aaaa"), file(b"mapped", b"aaaa")])
    script = """
        touch -r same /tmp/then; printf bbbb > same; touch -r /tmp/then same
        ln same hard; mkfifo pipe; ln -s /etc etc; truncate -s 1T zeros
        python3 -c '
import mmap, os
with open("mapped", "r+b") as file:
    mmap.mmap(file.fileno(), 0)[:] = b"cccc"
for _ in range(25):
    os.mkdir("d" * 200); os.chdir("d" * 200)'
    """
    assert run(sandbox, script).code == 0
    found = {each.path: each for each in sandbox.list_files(max_bytes=1000)}
    assert found[b"same"] == file(b"same", b"bbbb")[0]
    assert found[b"hard"].sha256 == sha256(b"bbbb")
    assert found[b"mapped"].sha256 == sha256(b"cccc")
    assert (found[b"zeros"].size, found[b"zeros"].sha256) == (2**40, b"")
    assert sorted(e.reason for e in found.values() if isinstance(e, Unsupported)) == [
        "fifo",
        "too_deep",
    ]
    assert list(sandbox.read_files([b"etc/passwd", b"pipe"])) == []


ATTEMPTS = """
    try() { if error=$(bash -c "$1" 2>&1); then echo done; else echo "${error##*: }"; fi; }
"""


def test_protected_paths_refuse_every_kind_of_change(sandbox):
    given = [file(b".env", b"1"), file(b"app/.env.production", b"2"), file(b".ssh/key", b"3")]
    sandbox.send_files("workspace", [*given, link(b".netrc", b"/tmp")])
    for _ in range(2):
        sandbox.protect([b".env", b"app/.env.production", b".ssh", b".netrc"])
    read_only, busy = "Read-only file system", "Device or resource busy"
    tries = {
        "echo x >> .env": read_only,
        "chmod 777 .env": read_only,
        "rm .env": busy,
        "mv app/.env.production moved": busy,
        "ln -sf /tmp/x .env": busy,
        "ln .env twin": "Invalid cross-device link",
        "rm .ssh/key": read_only,
        "touch .ssh/new": read_only,
        "mv .ssh ssh": busy,
        "cat .env && touch /tmp/x && echo new > app/ordinary": "done",
    }
    result = run(sandbox, ATTEMPTS + "\n".join(f"try '{each}'" for each in tries))
    assert dict(zip(tries, result.lines, strict=True)) == tries
    assert contents(sandbox) == {e.path: c[0] for e, c in given} | {b"app/ordinary": b"new\n"}


def test_writes_are_confined_to_the_writable_paths(sandbox):
    given = [file(b"data/in"), file(b"state.json"), file(b"logs/.env")]
    sandbox.send_files("workspace", given)
    sandbox.protect([b"logs/.env"], [b"out/deep/", b"state.json", b"logs", b"reports/today.md"])
    tries = {
        "touch new": "Read-only file system",
        "rm data/in": "Read-only file system",
        "echo x > logs/.env": "Read-only file system",
        "touch out/beside": "Read-only file system",
        "echo x > out/deep/file": "done",
        "echo x > state.json": "done",
        "echo x > /tmp/log && mv /tmp/log logs/": "done",
        "echo x > reports/today.md": "done",
    }
    result = run(sandbox, ATTEMPTS + "\n".join(f"try '{each}'" for each in tries))
    assert dict(zip(tries, result.lines, strict=True)) == tries
    written = {path for path, content in contents(sandbox).items() if content}
    assert written == {b"out/deep/file", b"state.json", b"logs/log", b"reports/today.md"}


def wait_for(batches, *paths):
    seen = set()
    while not seen >= set(paths):
        seen.update(next(batches))
    return seen


def test_files_sync_both_ways_while_the_job_runs(sandbox):
    given = [file(b"in/a", b"1"), file(b"in/.env", b"1"), file(b"out/mine", b"1")]
    sandbox.send_files("workspace", [*given, file(b"out/open", b"1"), file(b"in/old", b"1")])
    sandbox.protect([b"in/.env"], [b"out"])
    script = """
        echo changed > out/mine; ln -s /etc out/link; exec 3>> out/open 4> out/slow; echo half >&4
        echo ready; until [ -e in/new/go ]; do sleep .05; done
        cat in/a in/.env in/new/go; ls in
        mkdir -p /tmp/tree/deep out/x/y; echo x > /tmp/tree/deep/f; mv /tmp/tree out/
        echo x > out/x/y/draft; mv out/x/y/draft out/x/y/final
        until [ -e in/end ]; do sleep .05; done; exec 4>&-; sleep 900
    """
    start(sandbox, script)
    follow(sandbox, until=b"ready")
    original = sha256(b"1")
    with closing(sandbox.watch()) as batches:
        assert wait_for(batches, b"out/mine") == {b"out/mine"}

        assert not sandbox.replace_file(*file(b"out/mine", b"2"), original)
        assert not sandbox.replace_file(*file(b"out/mine", b"2"), None)
        assert not sandbox.replace_file(*file(b"out/open", b"2"), original)
        assert not sandbox.replace_file(*file(b"out/link/planted", b"2"), None)
        assert not sandbox.remove_file(b"out/mine", original)
        assert sandbox.remove_file(b"in/old", original)
        assert sandbox.replace_file(*file(b"in/a", b"2"), original)
        assert sandbox.replace_file(*file(b"in/.env", b"3"), original)
        assert sandbox.replace_file(*file(b"in/new/go", b"4"), None)

        assert b"out/slow" not in wait_for(batches, b"out/tree/deep/f", b"out/x/y/final")
        assert sandbox.replace_file(*file(b"in/end"), None)
        wait_for(batches, b"out/slow")
    assert follow(sandbox, until=b"new\n").stdout == b"ready\n234a\nnew\n"
    assert contents(sandbox)[b"out/mine"] == b"changed\n"
    assert Entry(b"in/a", Kind.FILE, 0o644, MTIME, 1, sha256(b"2")) in set(sandbox.list_files())
    assert not [path for path in contents(sandbox) if b"midwatch" in path]


def test_a_file_that_changes_while_it_is_read_raises_file_changed(sandbox):
    script = """
        head -c 30M /dev/zero > growing; echo steady > after; echo ready
        until [ -e go ]; do sleep .05; done; echo more >> growing; echo grown; sleep 900
    """
    start(sandbox, script)
    follow(sandbox, until=b"ready")
    files = sandbox.read_files([b"growing", b"after"])
    _, chunks = next(files)
    sandbox.replace_file(*file(b"go"), None)
    follow(sandbox, until=b"grown")
    with pytest.raises(FileChanged):
        list(chunks)
    assert [b"".join(chunks) for _, chunks in files] == [b"steady\n"]
