"""A real PostgreSQL on loopback, with SCRAM passwords."""

import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg
import pytest

from midwatch.stack import system
from midwatch.stack.part import Part
from midwatch.stack.ports import LOOPBACK, free_port
from tests.support.services import running

on_both_databases = pytest.mark.parametrize("database", ["sqlite", "postgresql"])


@dataclass(frozen=True)
class Postgres:
    port: int
    password: str
    host: str = LOOPBACK
    user: str = "midwatch"

    def url(self, database="postgres"):
        return f"postgresql://{self.user}:{self.password}@{self.host}:{self.port}/{database}"

    def new_database(self):
        """The URL of a new, empty database."""
        name = f"test_{secrets.token_hex(6)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def ready(self):
        try:
            psycopg.connect(self.url()).close()
        except psycopg.OperationalError:
            return False
        return True


def programs():
    """The folder of the system's PostgreSQL programs."""
    if not (found := sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))):
        system.install(["postgresql"])
        return programs()
    return found[0].parent


@contextmanager
def postgres():
    server, binaries = Postgres(free_port(), secrets.token_hex(12)), programs()
    # PostgreSQL refuses to run as root, and no other user can enter pytest's own folders.
    with tempfile.TemporaryDirectory(prefix="midwatch-postgres-") as name:
        folder, user = Path(name), []
        if os.geteuid() == 0:
            shutil.chown(folder, "nobody")
            user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
            user += ["--pdeathsig=keep"]
        (folder / "password").write_text(server.password)
        data = f"--pgdata={folder}/data"
        login = [f"--username={server.user}", f"--pwfile={folder}/password", "--auth=scram-sha-256"]
        initdb = [binaries / "initdb", data, *login, "--no-sync", "--no-locale", "--encoding=UTF8"]
        subprocess.run([*user, *initdb], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        options = ["-D", folder / "data", "-h", LOOPBACK, "-p", str(server.port), "-k", "", "-F"]
        argv = [*user, binaries / "postgres", *options, "-c", "max_connections=300"]
        with running(Part("postgres", argv, folder / "log", server.ready, stop_seconds=3)):
            yield server
