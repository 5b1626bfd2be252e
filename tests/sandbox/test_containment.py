"""What a job cannot reach. Each target is a canary that the test plants, and shows to be there."""

import json
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from midwatch.sandbox_image import layout
from tests.sandbox.jobs import SPEC, file, follow, run, start

PROBE = """
import errno, glob, json, os, socket, sys

def outcome(attempt):
    try:
        exec(attempt)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "reached"

def dial(address):
    socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET).connect(address)

def find_process(word):
    if not any(word in open(path).read() for path in glob.glob("/proc/[0-9]*/cmdline")):
        raise ProcessLookupError(errno.ESRCH, word)

def reopen_a_socket_of(pid):
    for path in glob.glob(f"/proc/{pid}/fd/*"):
        if os.path.exists(path) and os.readlink(path).startswith("socket:"):
            return os.open(path, os.O_RDWR)

print(json.dumps({attempt: outcome(attempt) for attempt in json.load(open("/skill/attempts"))}))
"""


def probe(sandbox, expected, launcher=""):
    attempts = json.dumps(list(expected)).encode()
    sandbox.send_files("skill", [file(b"probe.py", PROBE.encode()), file(b"attempts", attempts)])
    result = run(sandbox, f"{launcher} python3 /skill/probe.py")
    assert result.code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def canary():
    return f"canary-{secrets.token_hex(8)}"


def test_nothing_of_the_hosts_can_be_reached(sandbox, tmp_path, canary):
    planted = tmp_path / canary
    planted.write_text(canary)
    planted.chmod(0o644)
    waits = [sys.executable, "-c", "import sys; sys.stdin.read()", canary]
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_server(f"\0{canary}", family=socket.AF_UNIX) as abstract,
        subprocess.Popen(waits, stdin=subprocess.PIPE) as process,
    ):
        assert canary in Path(f"/proc/{process.pid}/cmdline").read_text()
        expected = {
            f"open({str(planted)!r})": "ENOENT",
            f"open('/proc/self/root/../..' + {str(planted)!r})": "ENOENT",
            f"dial({listener.getsockname()!r})": "ECONNREFUSED",
            f"dial('\\0{canary}')": "ECONNREFUSED",
            f"find_process({canary!r})": "ESRCH",
            "find_process('probe.py')": "reached",
            "assert [name for _, name in socket.if_nameindex()] == ['lo']": "reached",
        }
        assert probe(sandbox, expected) == expected
        for server in (listener, abstract):
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                server.accept()


def test_nothing_of_another_run_can_be_reached(sandboxes, canary):
    places = [f"{folder}/{canary}" for folder in ("/workspace", "/tmp", "/dev/shm", layout.HOME)]
    earlier, beside = sandboxes.create(SPEC), sandboxes.create(SPEC)
    assert run(earlier, f"touch {' '.join(places)}").code == 0
    sandboxes.remove(earlier.id)
    serve = (
        "import socket, time; s = socket.create_server(('', 8123)); print('up'); time.sleep(900)"
    )
    start(beside, f'touch {" ".join(places)}; python3 -c "{serve}" {canary}')
    assert follow(beside, until=b"up").code is None

    expected = {f"open({place!r})": "ENOENT" for place in places} | {
        "dial(('127.0.0.1', 8123))": "ECONNREFUSED",
        f"find_process({canary!r})": "ESRCH",
    }
    assert probe(sandboxes.create(SPEC), expected) == expected


def test_the_job_cannot_reach_the_agent_become_root_or_change_its_code(sandbox):
    control = f"{layout.SOCKETS}/{layout.CONTROL_SOCKET}"
    expected = {
        f"dial({control!r})": "EACCES",
        f"dial('/proc/1/root' + {control!r})": "EACCES",
        f"os.listdir({layout.PRIVATE!r})": "EACCES",
        "reopen_a_socket_of(1)": "ENXIO",
        "open('/proc/1/mem', 'rb')": "EACCES",
        "os.kill(1, 9)": "EPERM",
        "os.setuid(0)": "EPERM",
        "os.setgid(0)": "EPERM",
        "os.chroot('/tmp')": "EPERM",
        "os.chown('/workspace', 0, 0)": "EPERM",
        "assert 'CapEff:\\t0000000000000000' in open('/proc/self/status').read()": "reached",
        "assert len(os.listdir('/proc/self/fd')) == 4": "reached",
        # The image has programs that are set-uid root, and that bit gives nothing.
        "assert os.stat('/usr/bin/su').st_mode & 0o4000": "reached",
        "import ctypes; assert ctypes.CDLL(None).prctl(39, 0, 0, 0, 0) == 1": "reached",
        "open('/skill/probe.py', 'a')": "EACCES",
        "open('/skill/new', 'w')": "EACCES",
        "os.chmod('/skill/probe.py', 0o777)": "EPERM",
        "os.rename('/skill', '/tmp/skill')": "EACCES",
        "open('/usr/bin/env', 'a')": "EACCES",
        "assert all(' 9p ro' in m for m in open('/proc/mounts') if ' 9p ' in m)": "reached",
        "open('/opt/midwatch/midwatch/__init__.py', 'a')": "EACCES",
        f"open('{layout.GATES}/curl', 'a')": "EACCES",
        "open('/workspace/own', 'w')": "reached",
    }
    assert probe(sandbox, expected) == expected


def test_being_root_in_a_namespace_of_its_own_gives_the_job_nothing(sandbox):
    expected = {
        "assert os.getuid() == 0": "reached",
        f"dial('{layout.SOCKETS}/{layout.CONTROL_SOCKET}')": "EACCES",
        "os.kill(1, 9)": "EPERM",
        "open('/skill/probe.py', 'a')": "EACCES",
        "os.chmod('/skill/probe.py', 0o777)": "EPERM",
        "open('/usr/bin/env', 'a')": "EACCES",
    }
    assert probe(sandbox, expected, "unshare --user --map-root-user") == expected
