"""Memory, processes, disk and CPU."""

import pytest

from midwatch.model.errors import SandboxLost
from midwatch.model.units import GiB, MiB
from midwatch.sandbox.types import SandboxSpec
from tests.sandbox.jobs import follow, run, start
from tests.support import eventually

SMALL = SandboxSpec("default", 256 * MiB, 1)


@pytest.mark.parametrize("misreported", [{}, {"OOMKilled": False}], ids=["seen", "missed"])
def test_too_much_memory_ends_the_sandbox_and_says_so(sandboxes, misreported, monkeypatch):
    sandbox = sandboxes.create(SMALL)
    state = sandbox.container.state  # On cgroup v2, Docker can miss the kill.
    monkeypatch.setattr(sandbox.container, "state", lambda: state() | misreported)
    with pytest.raises(SandboxLost):
        run(sandbox, "python3 -c 'b\"x\" * 2**30'")
    assert sandbox.out_of_memory()
    assert not sandbox.alive()


def test_tmp_is_on_disk_and_counts_toward_its_use(sandboxes):
    sandbox = sandboxes.create(SMALL)
    result = run(sandbox, "head -c 300M /dev/zero > /tmp/large")
    assert result.code == 0
    assert 300 * MiB <= sandbox.disk_used() < 320 * MiB


def test_space_that_was_freed_before_it_was_measured_counts_toward_the_peak(sandbox):
    assert run(sandbox, "fallocate -l 2200M large && rm large").code == 0
    eventually(lambda: sandbox.container.min_disk_used() < 100 * MiB)
    assert 2200 * MiB - GiB <= sandbox.container.min_peak_disk_used() <= 2200 * MiB
    sandbox.disk_used(fresh=True)
    assert sandbox.peak_disk_used >= 2200 * MiB - GiB


def test_the_host_measures_the_disk_without_root_and_without_the_guest(sandbox, monkeypatch):
    start(sandbox, "fallocate -l 2200M large; echo written; sleep 900")
    assert follow(sandbox, until=b"written").code is None
    monkeypatch.setattr(sandbox, "_claimed_disk", 0)  # As if the guest lied.
    eventually(lambda: sandbox.disk_used() >= 2200 * MiB - GiB)
    monkeypatch.setattr(sandbox.container, "_upper", None)  # As if the worker were not root.
    assert 2200 * MiB - GiB <= sandbox.container.min_disk_used() <= 2200 * MiB


@pytest.mark.parametrize("overrides", [{"max_processes": 32}])
def test_a_job_that_forks_without_end_is_refused_and_can_be_stopped(sandbox):
    script = """exec python3 -c '
import errno, os, time
children = 0
try:
    while os.fork():
        children += 1
except OSError as error:
    print(errno.errorcode[error.errno], children, "refused")
time.sleep(900)'
    """
    start(sandbox, script)
    cause, children, _ = follow(sandbox, until=b"refused").stdout.split()
    assert cause == b"EAGAIN"
    assert 20 < int(children) <= 32
    sandbox.stop_job(0)
    assert follow(sandbox).code in (137, 143)


def test_the_limits_reach_the_container(sandboxes):
    sandbox = sandboxes.create(SandboxSpec("default", 300 * MiB, 0.5))
    limits = sandboxes._api.inspect_container(sandbox.container.name)["HostConfig"]
    assert limits["CpuQuota"] / limits["CpuPeriod"] == 0.5
    assert limits["Memory"] == limits["MemorySwap"] == 300 * MiB
    assert run(sandbox, "grep MemTotal /proc/meminfo").stdout.split()[1] == b"%d" % (300 * 1024)
