"""`try`, `--learn` and `--shell` in the real sandbox, from a real terminal."""

import re
import signal

import yaml

from midwatch.records import tenants
from midwatch.service.workspaces import unused_environments
from tests.support import eventually
from tests.support.registries import PythonIndex, wheel
from tests.support.runs import bills_of
from tests.support.terminal import on_a_terminal
from tests.tasks.test_prune import save

PROMPT = r"job@\S+\$ "


def test_a_try_shows_its_diff_and_delivery_and_keeps_neither(midwatch, stack, upstreams):
    client, api, phone = midwatch.client, upstreams.host().serve(), upstreams.host().serve()
    client.channels.add("phone", f"jsons://{phone.name}/hook")
    (midwatch.folder / "code").mkdir()
    script = midwatch.folder / "code/job.sh"
    script.write_text(f"curl -s {api.url}/orders\necho 'total: 12' > out/report.md\n")
    keys = {"skill": "code", "command": "sh /skill/job.sh", "allow": [api.name], "write": ["out/"]}
    keys |= {"sync": "live", "expect": {"changed": ["out/*"]}, "deliver": {"files": ["out/*"]}}
    save(midwatch.folder / "midwatch.yaml", report=keys)

    with on_a_terminal(midwatch, "try", "report") as screen:
        assert "curl -s" in screen.expect(r"\[y/N\]")
        screen.type("y\n")
        assert screen.finish() == 0
    for words in ("added out/report.md", "+total: 12", "Would deliver to phone: out/report.md"):
        assert words in screen.text
    [record] = client.runs.list()
    assert (record["trigger"], record["version"], record["files"]["added"]) == ("try", None, 1)
    assert [request.target for request in api.requests] == ["/orders"]
    assert len(bills_of(stack, record["id"])) == 1
    [approval] = client.audit.entries(kind="task.tried")
    assert (approval["run"], approval["detail"]["digest"]) == (record["id"], record["digest"])

    script.write_text(f"curl -s {api.url}/orders\necho 'no report today'\n")
    with on_a_terminal(midwatch, "try", "report") as screen:
        shown = screen.expect(r"\[y/N\]")
        assert "+echo 'no report today'" in shown
        assert "sh /skill/job.sh" not in shown
        screen.type("y\n")
        assert screen.finish() == 125
    assert "failed (expectation)" in screen.text
    assert (client.tasks.list(), list(client.files.log()), phone.requests) == ([], [], [])


def test_a_try_installs_dependencies_once_and_can_stand_for_a_date(midwatch, stack, upstreams):
    index = PythonIndex(upstreams.host(), [wheel("alpha", "1.0")])
    keys = {
        "command": "python3 -c 'import alpha; print(alpha.VERSION)'; echo $MIDWATCH_SCHEDULED_FOR",
        "dependencies": {"python": ["alpha"], "index": index.url},
        "schedule": "0 3 * * *",
        "timezone": "Asia/Tokyo",
    }
    save(midwatch.folder / "jobs.yaml", job=keys)
    arguments = ("try", "job", "--approve", "--file", "jobs.yaml", "--for", "2024-05-02")
    first = midwatch(*arguments)
    assert first.stdout == "1.0\n2024-05-01T18:00:00.000000Z\n"
    assert "Installing its dependencies" in first.stderr

    with stack.ctx.db.read() as tx:
        tenant = tenants.find(tx, midwatch.tenant)
    unused_environments.remove(stack.ctx, tenant.id)
    second = midwatch(*arguments)
    assert (second.stdout, "Installing" in second.stderr) == (first.stdout, False)


def test_one_pass_of_learn_finds_permissions_that_suffice(midwatch, upstreams):
    listed, api, hook, tracker = (upstreams.host().serve() for _ in range(4))
    command = f"""
        curl -fs {listed.url}/known
        for n in 1 2 3 4 5 6; do curl -fs {api.url}/v1/items/$n; done
        curl -fs {api.url}/admin || curl -fs {tracker.url}/a || curl -fs {tracker.url}/b || true
        curl -fs -d x {hook.url}/report
        test -d out
        mkdir -p out/daily && echo 1 > out/daily/a.tmp && mv out/daily/a.tmp out/daily/a.csv
    """
    keys = {"command": command, "allow": [listed.name], "deny": [f"{api.name}/admin"]}
    keys["write"] = ["out/other/", "unused/"]
    path = midwatch.folder / "midwatch.yaml"
    save(path, fetch=keys)
    with on_a_terminal(midwatch, "try", "fetch", "--approve", "--learn") as screen:
        for request, answer in (
            (f"GET {api.url}/v1/items/1", "y"),
            (f"GET {tracker.url}/a", "n"),
            (f"POST {hook.url}/report", "y"),
        ):
            assert request in screen.expect(r"\[y/N\]")
            screen.type(f"{answer}\n")
        assert screen.finish() == 0
    assert (len(api.requests), tracker.requests) == (6, [])
    learned = yaml.safe_load(screen.text[screen.text.rindex("    allow:") :])
    assert learned["write"] == ["out/daily/"]
    assert set(learned["allow"]) == {
        f"GET {listed.url}/known",
        f"GET {api.url}/v1/items/**",
        f"POST {hook.url}/report",
    }

    save(path, fetch=keys | learned)
    record = midwatch("try", "fetch", "--approve", json=True)
    assert (record["files"]["added"], record["egress"]) == (1, {"allowed": 8, "denied": 3})


def test_a_shell_has_job_control_and_the_tasks_policy(midwatch, stack, upstreams):
    allowed, other = upstreams.host().serve(lambda _: "welcome"), upstreams.host().serve()
    keys = {"command": "echo ran-$((6 * 7))", "allow": [allowed.name], "write": ["out/"]}
    save(midwatch.folder / "midwatch.yaml", job=keys | {"gates": {"commands": {"date *": "ask"}}})

    with on_a_terminal(midwatch, "try", "job", "--approve", "--shell") as screen:

        def run(line, expected):
            screen.type(f"{line}\r")
            screen.expect(expected)
            screen.expect(PROMPT)

        screen.expect(PROMPT)
        run('eval "$MIDWATCH_COMMAND"; id -un; dmesg | head -1', r"(?s)ran-42.*job.*gVisor")
        run(f"curl -s {allowed.url} {other.url}", r"(?s)welcome.*Midwatch denied")
        run("echo 1 > out/new.txt; touch top", "Read-only file system")

        watch = "import signal as s, os; s.signal(28, lambda *_: print(*os.get_terminal_size()))"
        screen.type(f"python3 -c '{watch}; print(6 * 9); [s.pause() for _ in range(9)]'\r")
        screen.expect(r"54\r")
        screen.resize(33, 111)
        screen.expect("111 33")
        screen.type("\x1a")
        screen.expect("Stopped")
        screen.expect(PROMPT)
        screen.type("fg\r")
        screen.expect("python3 -c")
        screen.resize(34, 112)
        screen.expect("112 34")
        screen.type("\x03")
        screen.expect("KeyboardInterrupt")
        screen.expect(PROMPT)

        screen.type("date +year-%Y\r")
        screen.expect(r"(?s)wants to run a command: date.*\[y/n\]")
        screen.type("y")
        screen.expect(r"year-\d{4}")
        screen.expect(PROMPT)
        run(r"printf '\033]52;c;aGk=\007copied-%s' 1", "copied-1")
        screen.type("exit 3\r")
        assert screen.finish() == 3
        assert screen.echoes
    assert "\x1b]" not in screen.text
    assert "added out/new.txt" in screen.text
    [record] = midwatch.client.runs.list()
    assert (record["version"], record["egress"]) == (None, {"allowed": 1, "denied": 1})
    assert len(bills_of(stack, record["id"])) == 1
    assert re.search(r"Ran .*python3 -c", midwatch("audit", "--run", record["id"]).stdout)


def test_a_shell_ends_at_the_tasks_timeout_or_when_its_terminal_hangs_up(midwatch):
    save(
        midwatch.folder / "midwatch.yaml",
        short={"command": "true", "timeout": "2s"},
        long={"command": "true"},
    )
    with on_a_terminal(midwatch, "try", "long", "--approve", "--shell") as screen:
        screen.expect(PROMPT)
        screen.process.send_signal(signal.SIGHUP)
        assert screen.finish() == 130
    with on_a_terminal(midwatch, "try", "short", "--approve", "--shell") as screen:
        assert screen.finish() == 124
    eventually(lambda: midwatch.client.runs.list(task="long", status="cancelled"))
