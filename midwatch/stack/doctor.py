"""`midwatch doctor`: checks each part, and says how to fix what is wrong."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from difflib import get_close_matches
from typing import TypedDict

from midwatch.client import Client
from midwatch.model.errors import Invalid, MidwatchError, Unavailable
from midwatch.model.health import Health
from midwatch.model.units import rounded_size
from midwatch.sandbox import image, runtime
from midwatch.sandbox.engine import connect, docker_call
from midwatch.service import disk
from midwatch.service.admin import health, regular_backup
from midwatch.service.admin.health import DEADLINE_SECONDS
from midwatch.service.billing import tiers
from midwatch.service.context import Context, open_context
from midwatch.service.retention import growth
from midwatch.settings import Settings, load_settings
from midwatch.stack import layout, state, system
from midwatch.stack.part import answers, last_line
from midwatch.stack.progress import say
from midwatch.storage.keyring import INSTALLATION
from midwatch.threads import in_thread

# What each health check has shown when it passes, unless that depends on the settings.
_PASSED = {
    "hosts": "none reports a fault",
    "runs": "none has waited too long",
    "builds": "none is stuck",
    "schedules": "every due time has its run",
}


class Check(TypedDict):
    part: str
    ok: bool
    detail: str  # What was found; for a fault, with its remedy.


def examine() -> Iterator[Check]:
    """A fault that would make every later check fail ends the list."""
    yield (loaded := _check("settings", _settings))
    if not loaded["ok"]:
        return
    settings = load_settings()
    yield _check("disk", lambda: _disk(settings))
    if not layout.is_chosen(settings, "docker_host"):
        yield _check("packages", _packages)
    if not all(layout.is_chosen(settings, name) for name in ("s3_url", "temporal_address")):
        yield (running := _check("stack", lambda: _stack(settings)))
        if not running["ok"]:
            return
    found = Health([], [])
    try:
        with open_context(settings) as ctx:
            found = health.examine(ctx)
            yield from _services(ctx, found)
    except Invalid as error:
        yield {"part": "services", "ok": False, "detail": str(error)}
    remedy = f"see {layout.dockerd_of(settings).log}"
    if layout.is_chosen(settings, "docker_host"):
        remedy = "check that dockerd, and MIDWATCH_DOCKER_HOST"
    yield _check("sandboxes", lambda: _sandboxes(settings), remedy)
    if not found.fault("records"):  # The API would only wait for the database too.
        yield _check("api", lambda: _in_time("The API", _api))


def _check(part: str, probe: Callable[[], str], remedy: str = "see the logs") -> Check:
    try:
        return {"part": part, "ok": True, "detail": probe()}
    except (MidwatchError, OSError) as error:
        return {"part": part, "ok": False, "detail": _advice(str(error), remedy)}


def _in_time(name: str, probe: Callable[[], str]) -> str:
    try:
        return in_thread(probe).result(DEADLINE_SECONDS)
    except TimeoutError:
        raise Unavailable(
            f"{name} did not answer within {DEADLINE_SECONDS}s; run `midwatch doctor`."
        ) from None


def _advice(fault: str, remedy: str) -> str:
    """Replace an error's advice to run `midwatch doctor`, which is no help here, with `remedy`."""
    cause, _, rest = fault.rpartition("; ")
    return f"{cause}; {remedy}." if "`midwatch doctor`" in rest else fault


def _settings() -> str:
    settings = load_settings()
    tiers.load(settings)
    known = {f"MIDWATCH_{name.upper()}" for name in Settings.model_fields}
    for name in sorted(set(os.environ) - known):
        if name.startswith("MIDWATCH_") and (near := get_close_matches(name, known, 1, 0.9)):
            raise Invalid(f"{name} is not a setting; rename it to {near[0]}, or unset it.")
    for name, value in settings:
        if name.endswith("_file") and value and not os.access(value, os.R_OK):
            raise Invalid(f"{value} cannot be read; put it there, or fix the setting {name}.")
    return f"home is {settings.home}"


def _disk(settings: Settings) -> str:
    if shortage := disk.shortage(settings):
        raise Unavailable(shortage)
    return f"{rounded_size(disk.room(settings))} free above the reserve"


def _packages() -> str:
    if missing := system.missing_packages():
        raise Unavailable(f"Missing: {', '.join(missing)}; `midwatch up` installs them.")
    return ", ".join(system.PACKAGES)


def _stack(settings: Settings) -> str:
    now = state.current(settings.home)
    if now is None:
        raise Unavailable("It is not up; start it with `midwatch up --detach`.")
    for part, url in (("api", now["api_url"]), ("worker", now["worker_url"])):
        if not answers(f"{url}/healthz", DEADLINE_SECONDS):
            log = layout.read(settings.home).log(part)
            raise Unavailable(f"The {part} does not answer ({last_line(log)}); see {log}.")
    return f"up, under process {now['supervisor_pid']}"


def _services(ctx: Context, found: Health) -> Iterator[Check]:
    """A line for each health check but the disk's, which needs no service and has come first."""
    settings = ctx.settings
    where = layout.read(settings.home)
    places = {
        "records": ("MIDWATCH_DATABASE_URL", settings.records_url.partition(":")[0], False),
        "s3": ("the MIDWATCH_S3_ settings", settings.s3_url, where.has_s3),
        "temporal": (
            "the MIDWATCH_TEMPORAL_ settings",
            settings.temporal_address,
            where.has_temporal,
        ),
    }
    passed, remedies = dict(_PASSED), {}
    for part, (names, place, embedded) in places.items():
        passed[part] = place
        remedies[part] = f"see {where.log(part)}" if embedded else f"check that server, and {names}"
    for part in found.checked:
        if part == "disk":
            continue
        if fault := found.fault(part):
            remedy = remedies.get(part, "see the logs")
            yield {"part": part, "ok": False, "detail": _advice(fault.finding.detail, remedy)}
        elif part == "workers":
            yield _check(part, lambda: f"{health.load(ctx).hosts} taking runs")
        elif part == "backup":
            yield _check(part, lambda: regular_backup.describe(ctx))
        else:
            yield {"part": part, "ok": True, "detail": passed.get(part, "no fault")}
    if not found.fault("s3"):
        yield _check("master key", lambda: _master_key(ctx))
    if not found.fault("records"):
        yield _check("growth", lambda: growth.report(ctx, bucket_in_home=where.has_s3))


def _master_key(ctx: Context) -> str:
    path = ctx.settings.master_key_path
    ctx.keyring.of(INSTALLATION)
    if path.stat().st_mode & 0o077:
        raise Invalid(f"Other users may read {path}; run `chmod 600` on it.")
    return f"{path} opens the bucket"


def _dockerd_version(settings: Settings) -> str:
    with closing(connect(settings)) as docker:
        return str(docker.api_version)


def _sandboxes(settings: Settings) -> str:
    """Start a bare container. A second `Sandboxes` would overwrite the worker's trace config."""
    _in_time("dockerd", lambda: _dockerd_version(settings))
    with closing(connect(settings)) as docker, docker_call("start a sandbox"):
        runtime.check(settings.runtime, docker.info().get("Runtimes") or {})
        tag = image.ensure(settings, say)
        gvisor = docker.create_host_config(runtime=settings.runtime, network_mode="none")
        probe = docker.create_container(tag, entrypoint=["uname", "-a"], host_config=gvisor)["Id"]
        try:
            docker.start(probe)
            docker.wait(probe, timeout=60)
            runtime.check_kernel(docker.logs(probe).decode(errors="replace"))
        finally:
            docker.remove_container(probe, force=True)
    return ". ".join(
        filter(None, [f"one started under gVisor, from {tag}", image.update_advice(settings)])
    )


def _api() -> str:
    with Client() as client:
        client.usage.list()
    return "answers, and accepts this CLI's key"
