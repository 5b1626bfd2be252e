"""The test sandbox of `up` and `doctor`."""

import platform
import subprocess
from contextlib import closing

import pytest

from midwatch.model.errors import Unavailable
from midwatch.sandbox import container, engine
from midwatch.settings import load_settings
from midwatch.stack import lifecycle, probe, system


@pytest.fixture
def refuse_mounts(monkeypatch):
    """Stands for Ubuntu 24.04's runsc, whose sandboxes start but cannot remount."""
    without = [name for name in container._CAPABILITIES if name != "SYS_ADMIN"]
    return lambda: monkeypatch.setattr(container, "_CAPABILITIES", without)


def test_up_refuses_a_sandbox_that_cannot_mount(dockerd, monkeypatch, tmp_path, refuse_mounts):
    monkeypatch.setenv("MIDWATCH_HOME", str(tmp_path))
    for name, value in dockerd.settings.items():
        monkeypatch.setenv(f"MIDWATCH_{name.upper()}", str(value))
    refuse_mounts()
    for _ in range(2):
        with pytest.raises(Unavailable, match=r"read-only.*not permitted.*`sudo apt-get "):
            lifecycle.prepare()
    assert not list((tmp_path / "sockets").iterdir())
    with closing(engine.connect(load_settings())) as api:
        assert not api.containers(all=True, filters={"name": "probe"})


def test_up_tries_again_only_after_a_change(dockerd, settings, refuse_mounts):
    probe.run_if_host_changed(settings, "one image")
    refuse_mounts()
    probe.run_if_host_changed(settings, "one image")
    with pytest.raises(Unavailable, match="read-only"):
        probe.run_if_host_changed(settings, "another image")


@pytest.mark.parametrize(
    ("release", "runsc", "first", "last"),
    [
        ("24.04", "/usr/bin/runsc", "sudo apt-get install", "sudo apt-get install --yes runsc"),
        ("24.04", "/my bin/runsc", "sudo rm '/my bin/runsc' &&", "install --yes runsc"),
        ("12", "/usr/bin/runsc", "sudo apt-get remove runsc", "runsc"),
    ],
)
def test_the_remedy_is_a_command_for_this_system(monkeypatch, release, runsc, first, last):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"VERSION_ID": release})
    command = system.runsc_remedy(runsc).split("`")[1]
    assert command.startswith(first)
    assert command.endswith(last)
    assert ("gvisor.list" in command) == (release == "24.04")
    subprocess.run(["sh", "-n", "-c", command], check=True)  # Parses it, and runs nothing.
