"""The virtual machine's disk: Debian 13, this checkout, and all that `up` would download.

Its files are kept in the cache between runs, and every run gets a new disk that is made of them.
"""

import filecmp
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from midwatch.stack import system
from midwatch.stack.programs import MINIO, TEMPORAL, cache_folder
from midwatch.stack.progress import say
from tests.support import services

CACHE = cache_folder() / "tests" / "vm"
CHECKOUT = Path(__file__).parents[2]

_RELEASE, _PYTHON = "trixie", "3.13"
_PACKAGES = [
    *("dbus", "linux-image-cloud-amd64", "systemd-sysv", "udev"),
    *("apparmor", "ca-certificates", "python3-venv", "sudo"),
    *("iproute2", "mmdebstrap", "runsc"),
]
_USER, _HOME = "tester", "/home/night shift"
_DATA = f"{_HOME}/.local/share/midwatch"
_INSTALLED = "/opt/midwatch"
_SET_UP = f"""
useradd --create-home --home-dir '{_HOME}' {_USER}
echo '{_USER} ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/{_USER}
echo vm >/etc/hostname
echo '127.0.0.1 localhost vm' >/etc/hosts
runuser -u {_USER} -- mkdir -p '{_HOME}/.cache/midwatch' '{_DATA}/docker'
"""


# systemd runs the checks that the kernel's command line names, and then shuts the machine down.
_UNIT = f"""
[Unit]
After=systemd-user-sessions.service
SuccessAction=poweroff
FailureAction=poweroff

[Service]
# The kernel patches its own code when the first CPU limit is set and when the last is removed,
# which can crash it under QEMU. With this limit, which never binds, it does so only once.
CPUQuota=1000%
User={_USER}
Environment=TERM=dumb
WorkingDirectory={_INSTALLED}
ExecStart={_INSTALLED}/.venv/bin/python -u -m tests.vm.checks $CHECKS
StandardOutput=tty
TTYPath=/dev/ttyS1
"""


def write(root, disk):
    """Bring the files in `root` up to date, and make a disk of them."""
    _add_checkout(root)
    _add_downloads(root)
    system.write_as_root(root / "etc/systemd/system/checks.service", _UNIT)
    disk.unlink(missing_ok=True)
    disk.touch()
    _as_root("mke2fs", "-q", "-t", "ext4", "-d", root, disk, "16G")


def system_files(*, testing):
    """Debian's own files. With `testing`, Docker comes from that suite."""
    suites = [_RELEASE, "testing"] if testing else [_RELEASE]
    options = [
        "--variant=important",
        f"--include={','.join(_PACKAGES)},docker.io/{suites[-1]}",
        f'--aptopt=APT::Default-Release "{_RELEASE}"',
    ]
    root = CACHE / f"{suites[-1]}-{hashlib.sha256(f'{options}{_SET_UP}'.encode()).hexdigest()[:8]}"
    if not root.exists():
        say(f"Installing Debian into {root}, which takes a few minutes.")
        CACHE.mkdir(parents=True, exist_ok=True)
        _as_root("rm", "-rf", "--one-file-system", *CACHE.glob(f"{suites[-1]}-*"))
        partial = root.with_suffix(".partial")
        sources = [f"deb {_mirror()} {suite} main" for suite in suites]
        _as_root("mmdebstrap", *options, *_mirror_options(), _RELEASE, partial, *sources)
        _as_root("chroot", partial, "sh", "-ec", _SET_UP)
        _as_root("mv", partial, root)
    return root


def _add_checkout(root):
    unwanted = ["--exclude=.git", "--exclude=.venv", "--filter=:- .gitignore"]
    _copy(CHECKOUT, root, _INSTALLED, "--no-owner", "--no-group", "--chmod=a+rX", *unwanted)
    _copy(_wheels(), root, "/opt/wheels", "--chmod=a+rX")
    # Under chroot these take seconds, and under emulation they would take many minutes.
    script = f"""
        cd {_INSTALLED}
        PIP_NO_INDEX=1 PIP_FIND_LINKS=/opt/wheels ./dev demo --help >/dev/null
        python3 -m compileall -q midwatch midwatch/*/ tests/support tests/vm
    """
    _as_root("chroot", root, "env", "-i", "PATH=/usr/bin", "sh", "-ec", script)


def _wheels():
    """The locked packages, for the Python of the virtual machine."""
    folder, lock = CACHE / "wheels", CHECKOUT / "requirements.lock"
    if not (folder / lock.name).exists() or not filecmp.cmp(lock, folder / lock.name):
        say("Downloading the Python packages.")
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
        subprocess.run([*pip, "--python-version", _PYTHON, "--requirement", lock], check=True)
        shutil.copy(lock, folder)
    return folder


def _add_downloads(root):
    for program in (MINIO, TEMPORAL):
        prefix = program.path().parents[1]
        _copy(prefix, root, f"{_HOME}/.cache/midwatch/programs/{prefix.name}", "--chmod=a+rX")
    # The image comes as a dockerd's files, since `docker load` takes minutes under emulation.
    with services.dockerd("vm") as own:
        with services.dockerd() as tests:
            services.copy_image(tests, own)
        for name in ("image", "overlay2"):
            _copy(own.docker_data / "data" / name, root, f"{_DATA}/docker/data/{name}")


def _copy(folder, root, target, *options):
    rsync = ["rsync", "--archive", "--hard-links", "--xattrs", "--numeric-ids", "--delete"]
    _as_root(*rsync, "--mkpath", *options, f"{folder}/", f"{root}{target}")


def _mirror():
    fields = "--format=$(REPO_URI)"
    listed = subprocess.check_output(
        ["apt-get", "indextargets", fields, "Label: Debian"], text=True
    )
    return listed.split()[0]


def _mirror_options():
    """This machine's own setting for its mirror, which as a snapshot may have old indexes."""
    found = subprocess.check_output(["apt-config", "dump", "Acquire::Check-Valid-Until"], text=True)
    return [f"--aptopt={line}" for line in found.splitlines()]


def _as_root(*argv, **options):
    subprocess.run(system.as_root(list(map(str, argv))), check=True, stdout=sys.stderr, **options)
