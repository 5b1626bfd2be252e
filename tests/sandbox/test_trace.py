"""System calls, from a real sandbox."""

import shlex

import pytest

from midwatch.sandbox.trace import summary
from midwatch.sandbox.trace.arguments import redact
from tests.sandbox.jobs import file, run

JWT = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJ4In0.c2ln"
SCRIPT = b"""
mkdir out; cd out; read < ../input
echo 1 > report; echo 2 >> report
touch /etc/refused 2>/dev/null
rm ../old
: < /dev/tcp/127.0.0.1/8123
read token < $MIDWATCH_TOKEN_FILE; /usr/bin/true $token
HIDDEN=$'\\xff' /usr/bin/true
exit 0
"""


def test_the_trace_tells_what_the_job_did_and_nothing_of_its_environment(sandbox):
    sandbox.set_token(JWT)
    sandbox.send_files("workspace", [file(b"old"), file(b"input")])
    sandbox.send_files("skill", [file(b"job.sh", SCRIPT)])
    assert run(sandbox, "exec bash /skill/job.sh", env={"PRIVATE": "canary"}).code == 0
    entries = sandbox.trace(last=True)
    recorded = [(kind, *(v for k, v in detail.items() if k != "pid")) for kind, detail in entries]
    assert recorded[1:-1] == [
        ("syscall.exec", "/usr/bin/bash", "bash /skill/job.sh"),
        ("syscall.exec", "/usr/bin/mkdir", "mkdir out"),
        ("syscall.write", "bash", "/workspace/out/report"),
        ("syscall.exec", "/usr/bin/touch", "touch /etc/refused"),
        ("syscall.write", "touch", "/etc/refused", "EACCES"),
        ("syscall.exec", "/usr/bin/rm", "rm ../old"),
        ("syscall.remove", "rm"),
        ("syscall.connect", "bash", "127.0.0.1:8123", "ECONNREFUSED"),
        ("syscall.exec", "/usr/bin/true", "/usr/bin/true …"),
    ]
    totals = {"programs": 7, "connections": 1, "writes": 3, "removals": 1}
    assert entries[-1] == ("syscall.totals", {**totals, "unlisted": 1, "dropped": 0})
    assert "canary" not in repr(entries)
    assert sandbox.trace(stored=len(entries)) == []


def test_a_chatty_job_is_counted_and_not_listed(sandbox):
    assert run(sandbox, "for n in {1..2000}; do : > $n; done").code == 0
    *entries, (_, totals) = sandbox.trace(last=True)
    most = summary.LIMITS["workspace"]
    assert len(entries) == 1 + most
    assert (totals["writes"], totals["unlisted"], totals["dropped"]) == (2000, 2000 - most, 0)


@pytest.mark.parametrize("overrides", [{"trace": "all"}])
def test_a_setting_records_every_call(sandbox):
    assert run(sandbox, "cd /no/such/place || umask 77").code == 0
    *entries, (_, totals) = sandbox.trace(last=True)
    calls = [call.split(" ", 1)[1] for _, detail in entries for call in detail.get("calls", ())]
    assert "chdir = ENOENT" in calls
    assert sum(totals["calls"].values()) == len(calls)


def test_what_gvisor_could_not_send_is_reported_as_dropped(sandbox):
    # The environment is part of the message, which then does not fit the socket.
    script = "printf -v x %100000s; A=$x B=$x C=$x /usr/bin/true; : > after"
    assert run(sandbox, script).code == 0
    *entries, (_, totals) = sandbox.trace(last=True)
    assert [kind for kind, _ in entries] == ["syscall.exec", "syscall.write"]
    assert (totals["programs"], totals["dropped"]) == (2, 1)


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("python3 /skill/report.py out/2027-01-05.md", None),
        ("pip install --quiet requests==2.32.0", None),
        ("rm -rf node_modules README.md", None),
        ("bash -c 'echo $KEY'", "bash -c …"),
        ("curl -d secret --data-raw words -H 'X-Key: 1'", "curl -d … --data-raw … -H …"),
        ("curl https://me:pw@api.test:8443/hook/T0K?key=1", "curl https://api.test:8443/…"),
        ("psql postgres://me:p/w@db.test/app", "psql postgres://db.test/…"),
        ("mysql -phunter2 --password=hunter2", "mysql -p… --password…"),
        ("env PASSWORD=hunter2 me:hunter2", "env … …"),
        ("tool sk-proj-Ab3dEf6hIj9k wJalrXUtnFEMI/K7MDENG 4111111111111111", "tool … … …"),
    ],
)
def test_a_command_is_recorded_without_what_could_be_data(line, kept):
    assert redact(shlex.split(line)) == (kept or line)
