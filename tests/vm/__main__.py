"""Checks Midwatch on Debian 13 with systemd and cgroup v2, in a virtual machine with no network."""

import argparse
import fcntl
import subprocess
import sys

from midwatch.stack.progress import say
from tests.support import prepare
from tests.vm import disk
from tests.vm.checks import AFTER_REBOOT, CHECKS, PASSED

_TOOLS = {"mke2fs": "e2fsprogs", "qemu-system-x86_64": "qemu-system-x86", "rsync": "rsync"}
_MAX_MINUTES = 45  # For one boot.
_MACHINE = [
    # Emulation needs no support from the host. AVX is slower than the code that it replaces there.
    *("-accel", "tcg,thread=multi", "-cpu", "max,-avx,-avx2", "-smp", "2", "-m", "4096"),
    *("-nodefaults", "-display", "none", "-nic", "none", "-no-reboot"),
]
_KERNEL = "root=/dev/vda rw console=ttyS0 panic=-1 mitigations=off systemd.wants=checks.service"


def main():
    options = _options()
    names = [name for name in CHECKS if name in (options.checks or CHECKS)]
    prepare.install(_TOOLS)
    folder = disk.CACHE / ("run-testing" if options.testing else "run")
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        root = disk.system_files(testing=options.testing)
        disk.write(root, folder / "disk.img")
        (folder / "console.log").write_text("")
        passed = _boot(root, folder, names)
        if "service" in passed and not _boot(root, folder, [AFTER_REBOOT]):
            passed.remove("service")
        if failed := " ".join(name for name in names if name not in passed):
            again = f"./dev test-vm {'--testing ' * options.testing}{failed}"
            sys.exit(f"Not passed; `{again}` repeats those. The disk and console are in {folder}.")
        (folder / "disk.img").unlink()
    say(f"Passed: {', '.join(names)}.")


def _options():
    parser = argparse.ArgumentParser("./dev test-vm", description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"of {', '.join(CHECKS)}; by default all")
    parser.add_argument("--testing", action="store_true", help="take Docker from Debian testing")
    options = parser.parse_args()
    if unknown := sorted(set(options.checks) - set(CHECKS)):
        parser.error(f"there is no check {unknown[0]}; choose from {', '.join(CHECKS)}")
    return options


def _boot(root, folder, names):
    """Run the machine until it shuts down, and return the checks that passed."""
    say(f"Booting, to check: {', '.join(names)}.")
    qemu = [
        *("timeout", "--foreground", "--verbose", f"{_MAX_MINUTES}m"),
        *("setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64", *_MACHINE),
        *("-kernel", root / "vmlinuz", "-initrd", root / "initrd.img"),
        *("-append", f'{_KERNEL} systemd.setenv="CHECKS={" ".join(names)}"'),
        *("-drive", "file=disk.img,format=raw,if=virtio,cache=unsafe"),
        *("-chardev", "file,id=console,path=console.log,append=on", "-serial", "chardev:console"),
        *("-serial", "stdio"),
    ]
    passed = set()
    with subprocess.Popen(qemu, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as vm:
        for line in (raw.decode(errors="replace").rstrip() for raw in vm.stdout):
            print(line, flush=True)
            passed.update(name for name in names if line.startswith(f"{PASSED} {name} "))
    return passed


if __name__ == "__main__":
    main()
