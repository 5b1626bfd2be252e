"""Turns a stored environment into an image layer, so that a sandbox starts with it in place.

Its files come from strangers' installers. None is unpacked on this host except by dockerd, in a
container that never starts, from an archive in which every path is below `layout.ENVIRONMENT`.
"""

import io
import re
import secrets
import tarfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from docker import APIClient
from docker.errors import APIError

from midwatch.model.files.entry import Entry, Kind
from midwatch.model.units import MiB
from midwatch.sandbox import builder, claims
from midwatch.sandbox.engine import connect, docker_call
from midwatch.sandbox_image import layout
from midwatch.settings import Settings

REPOSITORY = "midwatch-environment"

Files = Iterable[tuple[Entry, Iterable[bytes]]]

_COMMANDS = ("python/bin", "node/node_modules/.bin", "programs/node_modules/.bin")
_PATH = ":".join(f"{layout.ENVIRONMENT}/{folder}" for folder in _COMMANDS)
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NODE_MODULE = re.compile(rb"node/(node_modules/[^/]+)")
_MTIME = 946_684_800  # zip needs 1980 or later.
_SCRATCH = "midwatch-scratch-"  # The prefix of the containers that never start.
_TIMEOUT = 1800
_MARK_EVERY = 24 * 3600


class Layers:
    """The environments of one installation on one dockerd."""

    def __init__(self, api: Callable[[], APIClient], settings: Settings, installation: str) -> None:
        self._api, self._settings = api, settings
        self._prefix = f"{REPOSITORY}:{installation}-"
        self._platforms: dict[str, str] = {}
        self._marked: dict[str, float] = {}

    def platform(self, image_id: str) -> str:
        """An environment works on every image with the same platform."""
        if image_id not in self._platforms:
            with docker_call("read an image"), self._scratch(self._api(), image_id) as container:
                archive = b"".join(self._api().get_archive(container, layout.PLATFORM_FILE)[0])
            with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
                file = tar.extractfile(tar.getmembers()[0])
                self._platforms[image_id] = file.read().decode() if file else ""
        return self._platforms[image_id]

    def ensure(self, image_id: str, name: str, files: Callable[[], Files]) -> str:
        """The id of that image with the named environment, which is read only if it is new here."""
        tag = f"{self._prefix}{name}-{image_id.removeprefix('sha256:')[:16]}"
        with docker_call("add an environment to an image"):
            found = builder.once(self._api(), tag, lambda: self._make(image_id, tag, files()))
            if time.monotonic() > self._marked.get(tag, -_MARK_EVERY) + _MARK_EVERY:
                builder.tag(self._api(), found, tag)  # `image_cleanup` goes by the time of this.
                self._marked[tag] = time.monotonic()
        return found

    def remove_except(self, wanted: Callable[[], Collection[str]]) -> None:
        """Remove the layers of all other names, and the containers that a crash has left."""
        api = self._api()
        with docker_call("remove unused environments"):
            tags = [tag for found in api.images(REPOSITORY) for tag in found["RepoTags"] or ()]
            names = wanted()  # After the listing, so that it covers every layer that is listed.
            for tag in filter(lambda tag: tag.startswith(self._prefix), tags):
                if tag.removeprefix(self._prefix).partition("-")[0] not in names:
                    with suppress(APIError):  # A sandbox still has it.
                        api.remove_image(tag)
            for container in api.containers(all=True, filters={"name": _SCRATCH}):
                if container["Created"] < time.time() - 2 * _TIMEOUT:
                    with suppress(APIError):
                        api.remove_container(container["Id"], v=True, force=True)

    def _make(self, image_id: str, tag: str, files: Files) -> str:
        with connect(self._settings, _TIMEOUT) as api, self._scratch(api, image_id) as container:
            api.put_archive(container, "/", _in_large_pieces(_archive(files)))
            config = api.inspect_container(container)["Config"]
            variables = dict(pair.partition("=")[::2] for pair in config["Env"] or ())
            variables["PATH"] = f"{_PATH}:{variables.get('PATH', _USUAL_PATH)}"
            changes = {"Env": [f"{name}={value}" for name, value in variables.items()]}
            repository, _, name = tag.partition(":")
            return str(api.commit(container, repository, name, pause=False, conf=changes)["Id"])

    @contextmanager
    def _scratch(self, api: APIClient, image_id: str) -> Iterator[str]:
        name = _SCRATCH + secrets.token_hex(8)
        limits = api.create_host_config(runtime=self._settings.runtime, network_mode="none")
        api.create_container(image_id, name=name, host_config=limits, use_config_proxy=False)
        try:
            yield name
        finally:
            api.remove_container(name, v=True, force=True)


def _archive(files: Files) -> Iterator[bytes]:
    """A tar stream. Root owns every file, and no mode lets the job write or gain a right."""
    top, folders = layout.ENVIRONMENT.encode()[1:], {b""}
    large: dict[tuple[bytes, int], str] = {}
    yield _header(_member(top, Kind.FOLDER))
    for entry, content in files:
        # Nothing may be below a link. Docker takes a name with `.wh.` for a deletion.
        parent, _, name = claims.path(entry.path).rpartition(b"/")
        if parent not in folders or name.startswith(b".wh."):
            continue
        path = top + b"/" + entry.path
        member = _member(path, entry.kind, entry.size, entry.mode, entry.target)
        if entry.size >= MiB:  # Installers make hard links to large programs.
            first = large.setdefault((entry.sha256, member.mode), member.name)
            if first != member.name:
                member.type, member.linkname, member.size = tarfile.LNKTYPE, first, 0
        yield _header(member)
        if member.isdir():
            folders.add(entry.path)
        elif member.isfile():
            yield from content
            yield bytes(-entry.size % tarfile.BLOCKSIZE)
        # Node finds /node_modules from any folder, with `require` and with `import`.
        if module := _NODE_MODULE.fullmatch(entry.path):
            yield _header(_member(module[1], Kind.LINK, target=b"/" + path))
    # A login shell resets PATH. This file is read before the one that puts the gates first.
    profile = f"PATH={_PATH}:$PATH\n".encode()
    yield _header(_member(b"etc/profile.d/environment.sh", Kind.FILE, len(profile)))
    yield profile + bytes(-len(profile) % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE)


def _member(
    path: bytes, kind: Kind, size: int = 0, mode: int = 0, target: bytes = b""
) -> tarfile.TarInfo:
    member = tarfile.TarInfo(path.decode(errors="surrogateescape"))
    member.mtime = _MTIME
    member.mode = 0o644 if kind is Kind.FILE and not mode & 0o111 else 0o755
    if kind is Kind.FILE:
        member.size = size
    elif kind is Kind.FOLDER:
        member.type = tarfile.DIRTYPE
    else:
        member.type, member.linkname = tarfile.SYMTYPE, target.decode(errors="surrogateescape")
    return member


def _header(member: tarfile.TarInfo) -> bytes:
    return member.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")


def _in_large_pieces(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Each piece is sent as one HTTP chunk, in several system calls."""
    buffer = bytearray()
    for piece in pieces:
        buffer += piece
        if len(buffer) >= MiB:
            yield bytes(buffer)
            buffer.clear()
    yield bytes(buffer)
