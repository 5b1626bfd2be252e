"""A job's start, output and end, in a real sandbox."""

import hashlib
from itertools import islice

import pytest

from midwatch.model.errors import SandboxLost
from midwatch.sandbox.types import Exited, Job, Output, Tick
from midwatch.sandbox_image.protocol import CHUNK, WINDOW
from tests.sandbox.jobs import SPEC, contents, file, follow, run, start
from tests.support import eventually


def test_a_job_finds_its_tools_and_its_environment(sandbox):
    sandbox.set_token("first")
    sandbox.send_files("skill", [file(b"bin/hello", b"#!/bin/sh\necho hello\n", 0o700)])
    script = """
        echo "$(id -un) $PWD $HOME $GREETING $(cat $MIDWATCH_TOKEN_FILE)"
        /skill/bin/hello
        TZ=Asia/Tokyo date -d @0 +%H
        echo '{"a": 1}' | jq .a
        sqlite3 :memory: 'select 2'
        node -p 3
        git init -q . && git commit -q --allow-empty -m first && git rev-list --count HEAD
        pg_dump --version | cut -d' ' -f1
        cat /etc/ssl/certs/midwatch.pem; tail -1 /etc/ssl/certs/ca-certificates.crt
        ls -A /tmp
        echo complaint > /dev/stderr
        exit 137
    """
    result = run(sandbox, script, env={"GREETING": "grüß=dich"}, ca_pem="our CA\n")
    assert result.lines == [
        "job /workspace /home/job grüß=dich first",
        *["hello", "09", "1", "2", "3", "1", "pg_dump", "our CA", "our CA"],
    ]
    assert (result.stderr, result.code) == (b"complaint\n", 137)
    assert not sandbox.out_of_memory()


def test_the_locale_is_loaded_from_one_file(sandbox):
    result = run(sandbox, "printf é | wc -m; grep -o '/usr/lib/locale/.*' /proc/self/maps | uniq")
    assert result.lines == ["1", "/usr/lib/locale/locale-archive"]


def test_packages_install_with_no_option_and_no_root(sandbox):
    script = """
        mkdir -p wheel/tiny-1.dist-info package app && cd wheel
        echo 'def main(): print("from pip")' > tiny.py
        printf 'Metadata-Version: 2.1\\nName: tiny\\nVersion: 1\\n' > tiny-1.dist-info/METADATA
        printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n' > tiny-1.dist-info/WHEEL
        printf '[console_scripts]\\ntiny = tiny:main\\n' > tiny-1.dist-info/entry_points.txt
        touch tiny-1.dist-info/RECORD
        python -m zipfile -c ../tiny-1-py3-none-any.whl * && cd ..
        pip install -q tiny-1-py3-none-any.whl && tiny
        python -m venv --without-pip venv && venv/bin/python -m ensurepip --version | cut -c-3
        echo '{"name": "small", "version": "1.0.0"}' > package/package.json
        echo 'console.log("from npm")' > package/index.js
        cd app && npm install --silent --no-audit ../package && node -e 'require("small")'
    """
    result = run(sandbox, script)
    assert result.lines == ["from pip", "pip", "from npm"], result.stderr


def test_what_a_command_leaves_running_ends_with_it(sandbox):
    result = run(sandbox, "sleep 900 & setsid sleep 900 & echo ready | tee >(cat >&2)")
    assert (result.code, result.stdout, result.stderr) == (0, b"ready\n", b"ready\n")


@pytest.mark.parametrize(
    ("program", "code", "message"),
    [("no-such-tool", 127, "command not found"), ("/etc/passwd", 126, "Permission denied")],
)
def test_a_command_that_cannot_start_is_named(sandbox, program, code, message):
    sandbox.start(Job([program]))
    result = follow(sandbox)
    assert (result.code, result.stderr) == (code, f"midwatch: {program}: {message}\n".encode())


def test_a_stop_gives_every_process_its_grace_and_then_kills(sandbox):
    script = """
        (trap 'sleep 0.3; echo tidied; exit' TERM; echo one; sleep 900 & wait) &
        (trap '' TERM; sleep 0.2; echo two; sleep 900) &
        wait
    """
    start(sandbox, script)
    follow(sandbox, until=b"two")
    sandbox.stop_job(2)
    result = follow(sandbox)
    assert (result.lines, result.code) == (["one", "two", "tidied"], 143)


def test_a_job_that_was_stopped_first_never_starts(sandbox):
    sandbox.stop_job(0)
    result = run(sandbox, "echo ran")
    assert (result.stdout, result.code) == (b"", 143)


def test_output_waits_for_the_host_and_none_is_lost(sandbox):
    start(sandbox, "seq 1 3000000; touch finished")
    events, digest, offset = sandbox.events(0), hashlib.sha256(), 0
    quiet = 0
    while offset < WINDOW or quiet < 5:
        event = next(events)
        quiet = quiet + 1 if event == Tick() else 0
        if isinstance(event, Output):
            digest.update(event.data)
            offset = event.end_offset
    assert offset <= WINDOW + CHUNK
    assert contents(sandbox) == {}

    sandbox.acknowledge(offset)
    for event in events:
        if isinstance(event, Output):
            digest.update(event.data)
            sandbox.acknowledge(event.end_offset)
    assert event == Exited(0)
    expected = b"".join(b"%d\n" % n for n in range(1, 3_000_001))
    assert digest.digest() == hashlib.sha256(expected).digest()


def test_a_new_worker_takes_over_a_paused_job_which_started_once(open_host):
    first = open_host()
    sandbox = first.create(SPEC)
    script = "echo one; echo two; until [ -s $MIDWATCH_TOKEN_FILE ]; do sleep .05; done; echo three"
    start(sandbox, script)
    follow(sandbox, until=b"two\n")
    sandbox.acknowledge(4)
    sandbox.pause()
    sandbox.pause()
    first.close()

    second = open_host()
    try:
        assert second.ids() == [sandbox.id]
        again = second.attach(sandbox.id)
        assert again is second.attach(sandbox.id)
        assert again.image_id == sandbox.image_id != ""
        start(again, script)
        again.set_token("renewed")
        assert list(islice(again.events(4), 3)) == [Tick()] * 3
        again.resume()
        again.resume()
        result = follow(again, offset=4)
        assert (result.stdout, result.code) == (b"two\nthree\n", 0)
        # The trace goes on across the restart too.
        assert any(kind == "syscall.exec" for kind, _ in again.trace())
        with pytest.raises(SandboxLost, match="does not hold the output at offset 0"):
            follow(again, offset=0)
        second.remove(sandbox.id)
        assert second.ids() == []
        with pytest.raises(SandboxLost):
            second.attach(sandbox.id)
    finally:
        second.close()


@pytest.mark.parametrize("overrides", [{"host_grace": "0.2s"}])
def test_a_guest_exits_when_the_host_is_unreachable_for_too_long(sandbox):
    start(sandbox, "sleep 900")
    sandbox.detach()
    eventually(lambda: not sandbox.alive())
    assert sandbox.container.last_log_line() == "Timed out waiting for the host."
