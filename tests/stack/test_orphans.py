"""A sandbox that Docker has lost track of, as when dockerd dies while it starts one."""

import subprocess
from contextlib import closing

import docker

from midwatch.sandbox import image
from midwatch.settings import Settings
from midwatch.stack import system
from tests.support import eventually
from tests.support.stack import command_of, processes_in


def test_dockerds_supervisor_kills_it_and_spares_the_others(dockerd):
    settings, daemon = Settings(**dockerd.settings), dockerd.process

    def processes_of(container):
        found = processes_in(daemon.run_folder)
        return [pid for pid in found if container.id.encode() in command_of(pid)]

    def move(source, target):
        subprocess.run(system.as_root(["mv", str(source), str(target)]), check=True)

    options = {"runtime": settings.runtime, "network_mode": "none", "entrypoint": "sleep"}
    with closing(docker.DockerClient(dockerd.docker_host)) as client:
        lost, kept = (
            client.containers.run(image.ensure(settings), "900", detach=True, **options)
            for _ in range(2)
        )
        record = daemon.folder / "data" / "containers" / lost.id
        assert processes_of(lost)
        move(record, aside := record.with_name("aside"))
        try:
            eventually(lambda: not processes_of(lost), timeout=60)
            kept.reload()
            assert kept.status == "running"
        finally:
            move(aside, record)
            for container in (lost, kept):
                container.remove(force=True)
