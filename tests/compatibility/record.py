"""Records a release's surface, a home that it made and its backup, in `releases/NAME/`.

    python -m tests.compatibility.record CHECKOUT NAME

CHECKOUT is a checkout of the release, after `./dev install`.
"""

import os
import re
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support import services

HERE = Path(__file__).parent

# Logs, locks, the stopped stack's paths and pids, and what MinIO writes again by itself.
_LEFT_OUT = re.compile(
    r"home/(logs|.*\.lock|status\.json)"
    r"|home/s3/\.minio\.sys/(tmp|multipart|certs|pool\.bin|config/config\.json)"
    r"|home/s3/\.minio\.sys/buckets/(.*/)?\.(usage|bloom).*"
)


def main(checkout, name):
    folder = HERE / "releases" / name
    if folder.exists():
        sys.exit(f"{folder} exists, and the data of a release never changes.")
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        env = {key: value for key, value in os.environ.items() if not key.startswith("MIDWATCH_")}
        env["MIDWATCH_HOME"] = str(work / "home")

        def run(script):
            argv = [checkout / ".venv/bin/python", "-P", HERE / script]
            return subprocess.check_output(argv, cwd=work, env=env)

        surface = run("surface.py")
        with services.dockerd() as dockerd:
            env["MIDWATCH_DOCKER_HOST"] = dockerd.docker_host
            env["MIDWATCH_BASE_IMAGE"] = dockerd.base_image
            env["MIDWATCH_POOL_SIZE"] = "0"
            run("sample.py")

        local = [checkout, work, Path.home(), Path(sys.base_prefix, "lib")]
        local = [os.fsencode(text) for text in (*local, f"@{socket.gethostname()}")]
        mask(work / "home/temporal/temporal.db", local)
        files = sorted(path for top in ("home", "backup", "project") for path in kept(work, top))
        for path in filter(Path.is_file, [*files, work / "answers.json"]):
            if found := [text for text in local if text in path.read_bytes()]:
                sys.exit(f"{path.relative_to(work)} holds {found}; leave it out or mask it.")

        folder.mkdir(parents=True)
        (folder / "surface.txt").write_bytes(surface)
        (folder / "answers.json").write_bytes((work / "answers.json").read_bytes())
        with tarfile.open(folder / "sample.tar.xz", "w:xz") as archive:
            for path in files:
                archive.add(path, path.relative_to(work), recursive=False, filter=anonymous)


def kept(work, name):
    if not _LEFT_OUT.fullmatch(name):
        yield work / name
        for path in (work / name).glob("*"):
            yield from kept(work, f"{name}/{path.name}")


def mask(database, texts):
    """Overwrite this machine's names, which Temporal keeps in worker identities and stack traces.

    Each keeps its length, so the protobuf messages around it stay valid.
    """
    pattern = re.compile(b"|".join(map(re.escape, texts)))

    def masked(value):
        if not isinstance(value, bytes):
            return value
        return pattern.sub(lambda found: b"x" * len(found[0]), value)

    with closing(sqlite3.connect(database, isolation_level=None)) as db:
        db.create_function("mask", 1, masked)
        columns = db.execute(
            "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c "
            "WHERE t.type = 'table' AND (c.type LIKE '%BLOB' OR c.type LIKE '%BINARY%') "
            "AND t.name NOT LIKE '%fts%'"
        )
        for table, column in columns.fetchall():
            db.execute(f'UPDATE "{table}" SET "{column}" = mask("{column}")')
        db.execute("VACUUM")  # Free pages still hold the old values.


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
