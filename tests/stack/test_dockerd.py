import json
import subprocess
from pathlib import Path

import pytest

from midwatch.model.errors import Invalid
from midwatch.stack import system
from midwatch.stack.dockerd import Dockerd


def test_the_private_dockerd_spares_the_bridge_of_the_users_docker(tmp_path):
    system.ensure_packages()
    dockerd = Dockerd(tmp_path / "docker", "runsc-midwatch")
    dockerd.configure()
    # A network of its own stands for a machine on which Docker already runs.
    machine = ["unshare", "--net", "sh", "-c", 'ip link add docker0 type bridge && "$@"', "-"]
    subprocess.run(system.as_root([*machine, *dockerd.supervisor_command]), check=True)
    try:
        dockerd.wait_ready()
        assert "docker0:" in Path(f"/proc/{dockerd.pid}/net/dev").read_text()
        assert dockerd.run_folder.stat().st_mode & 0o077 == 0
    finally:
        dockerd.stop()
        subprocess.run(system.as_root(["rm", "-r", dockerd.folder, dockerd.run_folder]), check=True)


def test_new_data_avoids_containerds_image_store_and_earlier_data_keeps_its_store(tmp_path):
    def features():
        Dockerd(tmp_path, "runsc-midwatch").configure()
        return json.loads((tmp_path / "daemon.json").read_text()).get("features")

    assert features() == features() == {"containerd-snapshotter": False}
    (tmp_path / "daemon.json").write_text('{"live-restore": true}')
    assert features() is features() is None


@pytest.mark.parametrize("name", ["a,b", "a:b", "a\\b"])
def test_a_folder_that_overlayfs_cannot_name_is_refused(tmp_path, name):
    with pytest.raises(Invalid, match="set MIDWATCH_DOCKER_DATA"):
        Dockerd(tmp_path / name, "runsc-midwatch").configure()
