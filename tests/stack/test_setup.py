"""The rules by which a stack is set up, apart from any running one."""

import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from midwatch.model.errors import Invalid, Unavailable
from midwatch.settings import Settings
from midwatch.stack import layout, progress, system, systemd
from midwatch.stack.part import Part, rotate
from midwatch.stack.supervisor import Backoff

POLICY = """Package files:
 500 https://vendor.test/apt bookworm/main amd64 Packages
     release o=Vendor,n=bookworm,c=main,b=amd64
 500 http://mirror.test/debian bookworm-updates/main amd64 Packages
     release v=12-updates,o=Debian,a=oldstable-updates,n=bookworm-updates,c=main,b=amd64
 500 http://mirror.test/debian bookworm/main amd64 Packages
     release v=12.11,o=Debian,a=oldstable,n=bookworm,l=Debian,c=main,b=amd64
"""


def test_backports_come_from_the_machines_own_debian_mirror_and_only_once():
    source = system.backports_source(POLICY)
    assert source.endswith(" http://mirror.test/debian bookworm-backports main\n")
    present = POLICY + " 100 http://other.test/debian bookworm-backports/main amd64 Packages\n"
    assert system.backports_source(present) is None
    with pytest.raises(Unavailable, match="add bookworm-backports"):
        system.backports_source("Package files:\n")


def test_ports_and_credentials_last_and_differ_between_homes(tmp_path):
    first = layout.arrange(Settings(home=tmp_path / "a")).saved
    assert layout.arrange(Settings(home=tmp_path / "a")).saved == first
    assert Settings(home=tmp_path / "a").s3_url == first["s3_url"]
    second = layout.arrange(Settings(home=tmp_path / "b")).saved
    assert all(second[name] != first[name] for name in ("s3_secret_key", "docker_host"))


def test_saved_settings_survive_an_editor_and_damage_is_explained(tmp_path):
    saved, path = layout.arrange(Settings(home=tmp_path)).saved, tmp_path / "stack.toml"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert layout.read(tmp_path).saved == saved
    path.write_text("listen = ")
    with pytest.raises(Invalid, match="remove it"):
        layout.read(tmp_path)


def test_a_service_that_the_user_names_later_is_no_longer_embedded(tmp_path):
    assert layout.arrange(Settings(home=tmp_path)).has_s3
    (tmp_path / "config.toml").write_text('s3_url = "https://s3.test"')
    for _ in range(2):
        where = layout.arrange(Settings(home=tmp_path))
        assert (where.has_s3, where.has_temporal, where.has_docker) == (False, True, True)
    assert Settings(home=tmp_path).s3_access_key == ""


def test_an_address_that_the_user_chose_is_never_swapped_for_another(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = Settings(home=tmp_path, listen=f"127.0.0.1:{taken.getsockname()[1]}")
        with pytest.raises(Unavailable, match="change MIDWATCH_LISTEN"):
            layout.arrange(settings)
    for wrong in ("8420", "localhost:", "127.0.0.1:99999"):
        with pytest.raises(Invalid, match="write it like"):
            layout.arrange(Settings(home=tmp_path, listen=wrong))


def test_restarts_slow_down_while_a_part_keeps_dying_and_recover_after():
    backoff = Backoff()
    restarts = [tick / 4 for tick in range(160) if backoff.allows(tick / 4)]
    assert restarts == [0, 0.25, 0.75, 1.75, 3.75, 7.75, 15.75, 25.75, 35.75]
    assert backoff.allows(1000)
    assert backoff.allows(1000.25)


def test_a_part_that_cannot_start_is_reported_with_its_last_log_line(tmp_path):
    argv = [sys.executable, "-c", "raise SystemExit('The disk is full.')"]
    part = Part("s3", argv, tmp_path / "log", ready=lambda: False)
    part.start()
    with pytest.raises(Unavailable, match=r"`s3` did not start \(The disk is full\); see /"):
        part.wait_ready()

    waiting = Part("api", ["sleep", "900"], tmp_path / "api.log", ready=lambda: False)
    waiting.start()
    with pytest.raises(Unavailable, match=r"`s3` did not start \(The disk is full\)"):
        waiting.wait_ready(needed=[part])
    waiting.stop()


def test_a_time_limit_grows_on_a_slow_machine_and_still_ends(monkeypatch):
    def waited(slowness):
        now, seen = 0, []

        def passing(seconds):
            nonlocal now
            now += seconds

        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now, sleep=passing))
        monkeypatch.setattr(progress, "sum", lambda _: passing(slowness / 4), raising=False)
        assert not progress.wait_until(lambda: seen.append(now), 100)
        return round(seen[-1], -1)

    assert [waited(slowness) for slowness in (0.5, 4, 50)] == [100, 400, 1010]


def test_a_long_log_is_rotated_while_its_writer_keeps_it_open(tmp_path):
    log = tmp_path / "worker.log"
    with open(log, "ab", buffering=0) as writer:
        writer.write(b"old line\n")
        rotate(log, limit=5)
        writer.write(b"new\n")
        rotate(log, limit=5)
    assert (log.read_text(), (tmp_path / "worker.log.1").read_text()) == ("new\n", "old line\n")


def test_systemd_accepts_the_units_of_a_home_with_an_awkward_name(tmp_path, monkeypatch):
    home = tmp_path / '100% "my" $HOME'
    monkeypatch.setenv("MIDWATCH_HOME", str(home))
    if not system.find("systemd-analyze"):
        system.install(["systemd"])
    units = systemd.units(Settings(home=home))
    for name, text in units.items():
        (tmp_path / name).write_text(text)
    argv = ["systemd-analyze", "verify", *(tmp_path / name for name in units)]
    verified = subprocess.run(argv, capture_output=True, text=True)
    assert verified.returncode == 0
    assert "midwatch" not in verified.stderr
    dockerd_unit, stack = units.values()
    assert f'"{tmp_path}/100%% \\"my\\" $$HOME/docker"' in dockerd_unit
    assert "\nAfter=containerd.service\n" in dockerd_unit
    assert f'"MIDWATCH_HOME={tmp_path}/100%% \\"my\\" $HOME"' in stack


def test_the_manual_lists_exactly_the_settings_that_there_are():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    first_cells = "".join(re.findall(r"^\|([^|]*)\|", manual, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(Settings.model_fields)
