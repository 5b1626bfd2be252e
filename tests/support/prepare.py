"""Installs and builds what the suite needs before it starts, where sudo can ask for a password."""

import sys

from midwatch.sandbox import built_in_images, image
from midwatch.settings import Settings
from midwatch.stack import system
from midwatch.stack.programs import MINIO, TEMPORAL
from midwatch.stack.progress import say
from tests.support import agent_programs, groups, postgres, services, wheels

# Programs that tests drive, and their packages.
TOOLS = {
    "chromium": "chromium",
    "curl": "curl",
    "git": "git",
    "npm": "npm",
    "systemd-analyze": "systemd",
}


def install(programs):
    system.ensure_packages()
    # Since Debian 13, docker.io no longer holds the client.
    wanted = programs | {"docker": "docker-cli"}
    if missing := [package for name, package in wanted.items() if not system.find(name)]:
        system.install(missing)


def main():
    install(TOOLS)
    postgres.programs()
    MINIO.path()
    TEMPORAL.path()
    wheels.fetch(wheels.STRIPE)
    wheels.fetch(*wheels.CHARTS)
    list(agent_programs.packages())
    if "--image" in sys.argv:
        with services.dockerd() as dockerd, services.dockerd(groups.SPARE_DOCKERD) as spare:
            for name in built_in_images.NAMES:
                image.update(Settings(**dockerd.settings), name, say)
                services.copy_image(dockerd, spare, name)


if __name__ == "__main__":
    main()
