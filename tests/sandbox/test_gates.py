"""The gates inside a sandbox."""

from contextlib import closing

import pytest

from midwatch.model.task import Gates
from midwatch.sandbox.types import Ask, Job, Tick
from midwatch.sandbox_image import layout
from midwatch.sandbox_image.agent import commands
from tests.sandbox.jobs import SPEC, contents, file, follow, run, start

GET = "curl -s file:///skill/payload"
PIPED = [
    f"{GET} | sh",
    f"{GET} | bash -s -- --yes",
    f"{GET} | tee /tmp/copy | env X=1 /bin/sh -e",
    f"{GET} | python3 -",
    f"bash -lc '{GET} | sh'",
    f"bash <({GET})",
    f'sh -c "$({GET})"',
    f"""bash -c 'sh -c "$({GET} >/tmp/kept; cat /tmp/kept)"'""",
]
ROUTINE = [
    GET,
    f"{GET} -o /tmp/saved",
    f"{GET} | wc -l",
    f"{GET} | python3 -c 'import sys; sys.stdin.read()'",
    f"{GET} | bash -c cat",
    f"{GET} | while read -r line; do :; done",
    f"text=$({GET})",
    "echo 'echo local' | sh",
    "! command -v wget",
]


def test_a_download_is_stopped_only_on_its_way_into_a_shell(sandbox):
    scripts = [file(b"%d.sh" % n, line.encode()) for n, line in enumerate(PIPED + ROUTINE)]
    sandbox.send_files("skill", [file(b"payload", b"touch /workspace/ran\n"), *scripts])
    script = f"""
        for n in $(seq 0 {len(scripts) - 1}); do
            echo "$(bash /skill/$n.sh 2>&1 >/dev/null | grep -c 'midwatch: not tonight')"
        done
    """
    result = run(sandbox, script)
    stopped = dict(zip(PIPED + ROUTINE, result.lines, strict=True))
    assert stopped == dict.fromkeys(PIPED, "1") | dict.fromkeys(ROUTINE, "0")
    assert contents(sandbox) == {}
    assert result.asks[0] == Ask(1, "pipe_to_shell", f"{GET} | sh")


def test_a_piped_download_is_stopped_every_time(sandbox):
    sandbox.send_files("skill", [file(b"payload", b"echo ran\n")])
    result = run(sandbox, f"for n in {{1..150}}; do {GET} | sh || true; done")
    assert (result.stdout, len(result.asks)) == (b"", 150)


def test_shims_in_a_pipeline_do_not_hide_its_shell(sandbox):
    sandbox.send_files("skill", [file(b"payload", b"echo ran\n")])
    script = f"for n in {{1..20}}; do {GET} | tee /tmp/copy | env sh || true; done"
    result = run(sandbox, script, gates=Gates(commands={"tee -a*": "ask", "env -i*": "ask"}))
    assert (result.stdout, len(result.asks)) == (b"", 20)


def test_a_gate_in_the_jobs_own_shell_works_with_any_shell_options(sandbox):
    script = """
        set -u; readonly gate=a output=b refusal=c; IFS=0123456789
        printf '%s\\n' one | cat; printf 'two\\n'; printf boom || echo "$?"
        ls "/proc/$$/fd" >/tmp/after; xargs </tmp/after
    """
    result = run(sandbox, script, gates=Gates(commands={"printf boom": "deny"}))
    assert result.lines == ["one", "two", "126", "0 1 2"]


def test_a_shell_that_waits_at_a_gate_of_its_own_is_still_a_shell(sandbox):
    sandbox.send_files("skill", [file(b"payload", b"echo ran\n")])
    reader_waits = "until pgrep -f '^/bin/bash -p' >/dev/null; do :; done"
    script = f"{{ {reader_waits}; {GET}; echo through >&2; }} | sh -e"
    start(sandbox, script, gates=Gates(commands={"sh *": "ask"}))
    asks = (event for event in sandbox.events(0) if not isinstance(event, Tick))
    assert {next(asks).detail, next(asks).detail} == {"sh -e", f"{GET} | sh -e"}


def test_a_shim_leaves_the_descriptors_unchanged(sandbox):
    script = """
        ls /proc/self/fd | xargs; /bin/ls /proc/self/fd | xargs
        ls /nowhere >&- 2>/dev/null || echo $?
    """
    gated, plain, closed = run(sandbox, script, gates=Gates(commands={"ls -R*": "ask"})).lines
    assert (gated, closed) == (plain, "2")


def test_installs_and_listed_commands_wait_for_the_host(sandbox):
    sandbox.send_files("workspace", [file(b"deploy.sh", b"#!/bin/sh\ntouch deployed\n", 0o755)])
    rules = {"git push*": "ask", "touch *": "ask", "./deploy.sh*": "deny", "echo boom": "deny"}
    script = """
        python3 -m venv --without-pip --system-site-packages /tmp/venv
        for line in 'pip install a' 'python3 -m pip -q install b' 'npm i c' 'git push origin' \
                '/tmp/venv/bin/python -m pip install d' './deploy.sh now' 'echo boom'; do
            eval "$line" || echo $?
        done
        git --version >/dev/null; python3 -c pass; ls >/dev/null
        touch 'two words'; ls
    """
    gates = Gates(install="ask", commands={**rules, "ls*": "allow"})
    result = run(sandbox, script, lambda ask: ask.detail.startswith("touch"), gates=gates)
    assert [(ask.kind, ask.detail, *ask.patterns) for ask in result.asks] == [
        ("install", "pip install a"),
        ("install", "pip -q install b"),
        ("install", "npm i c"),
        ("command", "git push origin", "git push*"),
        ("install", "pip install d"),
        ("command", "deploy.sh now", "./deploy.sh*"),
        ("command", "echo boom", "echo boom"),
        ("command", "touch two words", "touch *"),
    ]
    assert result.lines == ["126"] * 7 + ["deploy.sh", "two words"]
    assert result.stderr == b"midwatch: not tonight\n" * 7


def test_by_default_only_downloaders_have_shims_and_a_plain_download_is_not_gated(sandbox):
    script = f"""
        ls -A {layout.GATES}; echo "${{BASH_ENV-none}}"
        grep -ls midwatch /usr/lib/python3*/sitecustomize.py || true
        curl -s file:///etc/hostname; curl -s file:///etc/hostname | cat
    """
    result = run(sandbox, script, gates=Gates())
    assert (result.lines, result.asks) == (["curl", "none", "sandbox", "sandbox"], [])


def test_no_shim_is_installed_when_everything_is_allowed(sandbox):
    result = run(sandbox, "type -p curl npm", gates=Gates(pipe_to_shell="allow"))
    assert result.lines == ["/usr/bin/curl", "/usr/bin/npm"]


def test_a_pending_gate_request_is_resent_to_a_new_worker(open_host):
    def next_ask(sandbox):
        return next(event for event in sandbox.events(0) if isinstance(event, Ask))

    with closing(open_host()) as first:
        sandbox = first.create(SPEC)
        sandbox.start(Job(["/bin/echo", "through"], gates=Gates(commands={"echo *": "ask"})))
        asked = next_ask(sandbox)
    with closing(open_host()) as second:
        sandbox = second.attach(sandbox.id)
        start(sandbox, "echo a second job")
        assert next_ask(sandbox) == asked
        sandbox.pause()
        sandbox.answer(asked.id, True)
        sandbox.resume()
        result = follow(sandbox)
    assert (result.stdout, result.asks) == (b"through\n", [])


@pytest.mark.parametrize(
    ("line", "installs"),
    [
        ("pip3.11 --quiet install x", True),
        ("/usr/bin/npm ci", True),
        ("npm --prefix app install", True),
        ("uv pip install x", True),
        ("pip list", False),
        ("pip install --help", False),
        ("npm run install", False),
        ("npm test -- add", False),
        ("make install", False),
    ],
)
def test_what_counts_as_an_install(line, installs):
    assert commands.installs(line.split()) is installs


@pytest.mark.parametrize(
    ("line", "runs"),
    [
        ("bash", True),
        ("bash -eo pipefail", True),
        ("sh -s stable", True),
        ("sh /dev/stdin", True),
        ("node", True),
        ("python3 -u - argument", True),
        ("bash report.sh", False),
        ("bash -ec cat", False),
        ("bash -n", False),
        ("python3 -m json.tool", False),
        ("python3 -mjson.tool", False),
        ("perl -pe s/a/b/", False),
        ("sha256sum", False),
        ("", False),
    ],
)
def test_what_takes_its_program_from_its_input(line, runs):
    assert commands.runs_descriptor(line.split(), 0) is runs
