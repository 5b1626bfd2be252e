"""A stack on a small file system of its own, for filling. Benchmarks use this too."""

import os
import shutil
import subprocess
from contextlib import contextmanager

from midwatch.model.units import GiB
from midwatch.settings import Settings
from midwatch.stack import system
from midwatch.stack.dockerd import Dockerd
from tests.support import services
from tests.support.stack import Stack


class SmallDisk:
    def __init__(self, path):
        self.path = path

    @property
    def free(self):
        return shutil.disk_usage(self.path).free

    @contextmanager
    def leaving(self, free):
        """During the block, another program holds all but this many bytes."""
        filler = self.path / "filler"
        try:
            with filler.open("wb") as file:
                try:
                    os.posix_fallocate(file.fileno(), 0, self.free - free)
                except OSError:  # The file's own metadata needs a few blocks.
                    if free:
                        raise
            yield
        finally:
            filler.unlink()


@contextmanager
def small_disk(folder, size=3 * GiB):
    """A sparse file, mounted as ext4. Blocks that are only allocated cost the real disk nothing."""
    file, path = folder / "disk.img", folder / "disk"
    path.mkdir()
    with file.open("wb") as sparse:
        sparse.truncate(size)
    try:
        # With no blocks kept for root, the disk is full for every process at the same time.
        _as_root("mkfs.ext4", "-qm0", "-E", f"root_owner={os.getuid()}:{os.getgid()}", file)
        _as_root("mount", "-o", "loop", file, path)
        try:
            yield SmallDisk(path)
        finally:
            _as_root("umount", "--recursive", "--lazy", path)
    finally:
        file.unlink()


@contextmanager
def stack_on(disk, dockerd, env=(), **settings):
    """Every part keeps its data on the disk. The image is copied from `dockerd`."""
    home = disk.path / "home"
    daemon = Dockerd(home / "docker", Settings.model_fields["runtime"].default)
    with services.running(daemon, docker_host=daemon.host) as own:
        services.copy_image(dockerd, own)
        stack = Stack(home, base_image=dockerd.base_image, **settings)
        stack.cli.env.update(env)
        with stack:
            yield stack


def _as_root(*argv):
    subprocess.run(system.as_root(list(map(str, argv))), check=True)
