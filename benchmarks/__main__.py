"""`./dev bench [NAME [ARGS]]`: runs one benchmark of this folder, or each in turn."""

import subprocess
import sys
from pathlib import Path

from tests.support import prepare

PEERS = {"restic": "restic"}


def names():
    """A benchmark is a module that can be run. The others are what benchmarks share."""
    modules = sorted(Path(__file__).parent.glob("[!_]*.py"))
    return [path.stem for path in modules if '__name__ == "__main__"' in path.read_text()]


def run(name, arguments=()):
    prepare.install(PEERS)
    print(f"== {name}", file=sys.stderr, flush=True)
    return subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments]).returncode


def main(name=None, *arguments):
    if name is None:
        failed = [name for name in names() if run(name)]
        return f"These benchmarks failed: {', '.join(failed)}." if failed else 0
    if name not in names():
        return f"There is no benchmark {name}; choose one of {', '.join(names())}."
    return run(name, arguments)


sys.exit(main(*sys.argv[1:]))
