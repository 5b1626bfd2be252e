"""The real servers, started as `midwatch up` starts them. Benchmarks use these too."""

import fcntl
import secrets
from contextlib import closing, contextmanager
from dataclasses import dataclass

import docker

from midwatch.sandbox import builder, built_in_images, image
from midwatch.settings import Settings
from midwatch.stack import system
from midwatch.stack.dockerd import Dockerd
from midwatch.stack.minio import minio_part
from midwatch.stack.part import Part
from midwatch.stack.ports import LOOPBACK, free_port
from midwatch.stack.programs import cache_folder
from midwatch.stack.temporal import temporal_part


@dataclass(frozen=True)
class Service:
    """A running server. Its `settings` are arguments for `Settings`, and also its attributes."""

    process: Part | Dockerd
    settings: dict

    def __getattr__(self, name):
        try:
            return self.settings[name]
        except KeyError:
            raise AttributeError(name) from None


@contextmanager
def running(part, **settings):
    part.start()
    try:
        part.wait_ready()
        yield Service(part, settings)
    finally:
        part.stop()


def minio(folder):
    url = f"http://{LOOPBACK}:{free_port()}"
    access, secret = secrets.token_hex(10), secrets.token_hex(20)
    part = minio_part(folder / "data", folder / "log", url, access, secret)
    return running(part, s3_url=url, s3_access_key=access, s3_secret_key=secret)


def temporal(folder):
    address, ui_url = f"{LOOPBACK}:{free_port()}", f"http://{LOOPBACK}:{free_port()}"
    part = temporal_part(folder / "data", folder / "log", address, ui_url)
    return running(part, temporal_address=address, temporal_ui_url=ui_url)


@contextmanager
def dockerd(name="first"):
    """A dockerd whose data outlives the test run, since building the image takes minutes.

    One test run at a time has the data of a given name; another waits here.
    """
    system.ensure_packages()
    folder = cache_folder() / "tests" / f"docker-{name}"
    folder.mkdir(parents=True, exist_ok=True)
    daemon = Dockerd(folder, Settings.model_fields["runtime"].default)
    with open(folder / "tests.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        daemon.stop()  # A test run that was killed leaves its own.
        # With this base_image, no test asks a registry for anything.
        values = {"docker_host": daemon.host, "docker_data": folder, "base_image": "mmdebstrap"}
        with running(daemon, **values) as service:
            yield service


def embedded(dockerd):
    """Settings under which `up` treats this dockerd as its own, so that `down` stops it."""
    return dockerd.settings | {"docker_host": None}


def copy_image(source, target, name=image.DEFAULT):
    """Give `target` the built-in image that `source` has, which would take minutes to build."""
    settings = Settings(**source.settings)
    image.ensure(settings, name=name)
    tags = [built_in_images.recipe_tag(settings, name), built_in_images.name_tag(settings, name)]
    with (
        closing(docker.APIClient(source.docker_host, timeout=600)) as theirs,
        closing(docker.APIClient(target.docker_host, timeout=600)) as ours,
    ):
        wanted = builder.id_of(theirs, tags[1])
        if not builder.id_of(ours, wanted):
            list(ours.load_image(theirs.get_image(wanted)))
        for tag in tags:
            if builder.id_of(theirs, tag) == wanted:
                builder.tag(ours, wanted, tag)


def packages_tag(dockerd):
    """The default image below its agent: Debian with Python."""
    return built_in_images.name_tag(Settings(**dockerd.settings), image.DEFAULT)
