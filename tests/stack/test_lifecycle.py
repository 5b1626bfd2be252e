"""`up`, `down`, `status`, `doctor` and `demo`, on real stacks."""

import json
import signal
import socket
from pathlib import Path

import pytest

from midwatch.stack import layout
from midwatch.stack.ports import port_of
from tests.support import eventually, services, web
from tests.support.stack import Stack, command_of, processes_in

IPV4_LOOPBACK, IPV6_LOOPBACK = "0100007F", "00000000000000000000000001000000"


def listeners(pid):
    """The addresses of the TCP sockets on which a process listens, as the kernel writes them."""
    own = {link.readlink().name for link in Path(f"/proc/{pid}/fd").iterdir() if link.exists()}
    tables = "".join(Path(f"/proc/net/{name}").read_text() for name in ("tcp", "tcp6"))
    rows = [line.split() for line in tables.splitlines()]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


def test_status_names_live_parts_that_listen_only_on_loopback(stack):
    status = stack.cli("status", json=True)
    assert set(status["pids"]) == {"worker", "api", "temporal", "s3", "docker"}
    assert all(map(command_of, status["pids"].values()))
    assert all(Path(status["data_dirs"][name]).is_dir() for name in ("s3", "temporal", "records"))
    for part in ("worker", "api", "temporal", "s3"):
        assert listeners(status["pids"][part]) - {IPV6_LOOPBACK} == {IPV4_LOOPBACK}, part
    namespace = web.get(f"{status['temporal_ui_url']}/api/v1/namespaces/default").json()
    assert namespace["config"]["workflowExecutionRetentionTtl"] == f"{30 * 86400}s"
    for name in ("master.key", "stack.toml", "login.json"):
        assert (stack.home / name).stat().st_mode & 0o077 == 0
    assert stack.up()["pids"] == status["pids"]
    assert "up already" in stack.cli("up", code=1).stderr


def test_the_demo_writes_a_report_under_gvisor_and_shows_in_metrics_and_logs(stack):
    elsewhere = {"MIDWATCH_URL": "http://127.0.0.1:0", "MIDWATCH_API_KEY": "another-servers"}
    done = stack.cli("demo", "--json", env=elsewhere)
    record = json.loads(done.stdout)
    assert (record["status"], record["files"]["added"]) == ("succeeded", 1)
    assert record["egress"] == {"allowed": 0, "denied": 1}
    for shown in ("gVisor", "| Total    |  610.40 |", "Overwriting the orders:", "403"):
        assert shown in done.stderr

    metrics = web.get(f"{stack.status['api_url']}/metrics").text
    for counted in (
        "midwatch_start_delay_seconds_count",
        'midwatch_step_seconds_count{step="sync_out"}',
        "midwatch_pool_takes_total{",
        "midwatch_egress_denials_total{",
    ):
        lines = [line for line in metrics.splitlines() if line.startswith(counted)]
        assert sum(float(line.split()[-1]) for line in lines) > 0, counted
    logged = [json.loads(line) for line in stack.log("worker").splitlines() if record["id"] in line]
    steps = {line.get("step") for line in logged if line.get("run_id") == record["id"]}
    assert {"provision", "execute", "settle"} <= steps


def test_doctor_passes_a_healthy_stack_and_gives_the_fix_for_each_fault(stack, tmp_path):
    def faults(**env):
        checks = stack.cli("doctor", json=True, code=1, env=env)
        return {check["part"]: check["detail"] for check in checks if not check["ok"]}

    assert {"sandboxes", "master key"} <= {c["part"] for c in stack.cli("doctor", json=True)}
    found = faults(MIDWATCH_RUNTIME="runc", MIDWATCH_S3_SECRET_KEY="wrong", MIDWATCH_API_KEY="no")
    assert set(found) == {"s3", "sandboxes", "api"}
    assert "apt-get install runsc" in found["sandboxes"]
    assert not any("midwatch doctor" in detail for detail in found.values())
    assert "MIDWATCH_POOL_SIZE" in faults(MIDWATCH_POOLSIZE="4")["settings"]
    assert "midwatch up" in faults(MIDWATCH_HOME=str(tmp_path))["stack"]


@pytest.fixture
def own(second_dockerd, tmp_path):
    """A stack with its own dockerd, in a home whose path is too long for a unix socket."""
    home = tmp_path / ("a long name, with spaces " * 4).strip() / "it's #1; 100% $HOME? *"
    home.mkdir(parents=True)
    with Stack(home, **services.embedded(second_dockerd), pool_size=1) as own:
        yield own
    second_dockerd.process.start()
    second_dockerd.process.wait_ready()


def test_a_second_stack_survives_its_parts_deaths_and_a_power_cut(stack, own):
    count = ("run", "--approve", "--", "sh", "-c", "echo x >> tally; wc -l < tally")
    assert own.cli(*count).stdout == "1\n"

    killed = {part: own.kill(part) for part in own.status["pids"]}
    eventually(lambda: all(own.status["pids"][p] not in (None, pid) for p, pid in killed.items()))
    own.up()
    assert own.cli(*count).stdout == "2\n"

    before = own.status
    own.cut_power()
    assert "is down" in own.cli("status", code=1).stderr
    # Meanwhile another program has taken the API's port.
    with socket.create_server(("127.0.0.1", port_of(before["api_url"]))):
        after = own.up()
    assert after["api_url"] != before["api_url"]
    assert after["temporal_ui_url"] == before["temporal_ui_url"]
    assert own.cli(*count).stdout == "3\n"

    pids = [after["supervisor_pid"], *after["pids"].values()]
    own.down()
    eventually(lambda: not any(map(command_of, pids)))
    assert not processes_in(layout.dockerd_of(own.settings).run_folder)
    assert own.cli("down", json=True) == {"stopped": False}
    assert web.get(f"{stack.status['api_url']}/readyz").status_code == 200


def test_up_in_the_foreground_stops_at_ctrl_c_and_never_replaces_a_lost_key(dockerd, tmp_path):
    stack = Stack(tmp_path, **dockerd.settings, pool_size=0)
    with stack.cli.start("up") as up:
        try:
            assert any("Ctrl-C" in line for line in up.stderr)
            pids = list(filter(None, stack.status["pids"].values()))
        finally:
            up.send_signal(signal.SIGINT)
        assert up.wait(120) == 0
    assert not any(map(command_of, pids))
    assert dockerd.process.ready()

    (tmp_path / "master.key").unlink()
    assert "put it back" in stack.cli("up", "--detach", code=1).stderr
    assert not (tmp_path / "master.key").exists()
    eventually(lambda: stack.cli("down", json=True) == {"stopped": False})
