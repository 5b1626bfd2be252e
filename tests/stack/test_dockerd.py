import subprocess
from pathlib import Path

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
