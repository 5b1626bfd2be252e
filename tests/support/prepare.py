"""Installs and builds what the suite needs before it starts, where sudo can ask for a password."""

from midwatch.sandbox import image
from midwatch.settings import Settings
from midwatch.stack import system
from midwatch.stack.programs import MINIO, TEMPORAL
from midwatch.stack.progress import say
from tests.support import postgres, services

# Programs that tests drive as real clients, each in the package of its name.
CLIENTS = ("chromium", "curl", "git")


def main():
    if missing := [name for name in CLIENTS if not system.find(name)]:
        system.install(missing)
    postgres.programs()
    MINIO.path()
    TEMPORAL.path()
    with services.dockerd() as dockerd:
        image.ensure(Settings(**dockerd.settings), say)


if __name__ == "__main__":
    main()
