"""One attempt of a build, on its host: the installers run in a sandbox that has no workspace."""

import json
import time
from contextlib import closing, suppress
from datetime import timedelta
from urllib.parse import unquote, urlsplit

from midwatch.model.dependencies import failures
from midwatch.model.dependencies.activity_io import BuildAttempt
from midwatch.model.dependencies.declaration import declare
from midwatch.model.dependencies.network import destinations_in
from midwatch.model.dependencies.types import Cause
from midwatch.model.errors import Invalid, NotFound, OverLimit, SandboxLost, Unavailable
from midwatch.model.files.entry import Kind
from midwatch.model.files.tree import EMPTY, find
from midwatch.model.runs.outcomes import last_lines
from midwatch.model.skill import SkillFile
from midwatch.model.task import Gates
from midwatch.model.units import GiB, MiB, format_duration, format_size, pluralize, rounded_size
from midwatch.records import environments, tasks, tenants
from midwatch.sandbox.guest import Sandbox
from midwatch.sandbox.types import Exited, Job, Output, SandboxSpec
from midwatch.sandbox_image import layout
from midwatch.service.attempts.executor import Executor
from midwatch.service.billing import tiers
from midwatch.service.dependencies import builds, collection
from midwatch.service.dependencies.build_gateway import BuildGateway
from midwatch.service.dependencies.build_log import BuildLog
from midwatch.service.environments import layers, requests
from midwatch.service.secrets import secret_store
from midwatch.service.workspaces import skills
from midwatch.service.workspaces.store import Store

MIN_MEMORY = 1 * GiB
MAX_DISK = 20 * GiB

_ARGV = ("/usr/bin/python3", "-I", f"{layout.PROGRAMS}/installer.py")
_POLL_SECONDS = 0.5
_SHOWN = 10
_MAX_LOCK = 32 * MiB
_UNREACHABLE = {
    "private_address": "has no public address; the operator can open it with MIDWATCH_EGRESS_HOSTS",
    "upstream_certificate": "has a certificate that is not trusted; the operator can add its "
    "authority to MIDWATCH_EGRESS_CA_FILE",
    "upstream": "does not answer; check the address, or try again later",
}


class Installer:
    """Runs the builds of one host."""

    def __init__(self, host: Executor) -> None:
        self._host = host
        self._live: dict[BuildAttempt, _Installation] = {}

    def install(self, attempt: BuildAttempt) -> None:
        """Raises only for a fault of the platform, after which another attempt may succeed."""
        try:
            self._live[attempt] = _Installation(self._host, attempt)
            self._live[attempt].run()
        except (Invalid, NotFound, OverLimit) as error:
            sent = self._live[attempt].requests_sent if attempt in self._live else {}
            with self._host.ctx.db.write(attempt.tenant_id) as tx:
                builds.fail(self._host.ctx, tx, builds.fence(tx, attempt), str(error), sent)
        finally:
            self._live.pop(attempt, None)

    def progress(self, attempt: BuildAttempt) -> str:
        live = self._live.get(attempt)
        return last_lines(live.log.tail.encode()) if live else ""

    def sandbox_ids(self) -> list[str]:
        return [live.sandbox_id for live in list(self._live.values()) if live.sandbox_id]


class _Installation:
    def __init__(self, host: Executor, attempt: BuildAttempt) -> None:
        self._host, self._ctx, self._attempt = host, host.ctx, attempt
        with self._ctx.db.read() as tx:
            self._build = builds.fence(tx, attempt)
            revision = tasks.revision(tx, attempt.tenant_id, self._build.revision)
            self._tier = tiers.tier_named(self._ctx, tenants.get(tx, attempt.tenant_id).tier)
        declared = declare(revision.spec, skills.load(self._ctx, attempt.tenant_id, revision.skill))
        assert declared, "Only a revision with a declaration has a key."
        settings = self._ctx.settings
        self._declared = declared
        self._index = declared.index or settings.python_index
        self._registry = declared.registry or settings.npm_registry
        self._memory = max(revision.spec.memory, MIN_MEMORY)
        self._disk = min(self._tier.disk or MAX_DISK, MAX_DISK)
        self.log = BuildLog(self._ctx, attempt)
        self.sandbox_id: str | None = None
        self.requests_sent: dict[str, object] = {}

    def run(self) -> None:
        with self._ctx.db.read() as tx:
            for name in secret_store.missing(tx, self._attempt.tenant_id, self._declared.secrets):
                raise Invalid(
                    f"The secret {name} is not set; run `midwatch secret set {name} --host HOST`, "
                    f"then `midwatch deps {self._build.task} --update`."
                )
        sandboxes = self._host.sandboxes
        sandbox = sandboxes.create(SandboxSpec(self._declared.image, self._memory, self._tier.cpus))
        self.sandbox_id = sandbox.id
        try:
            self._install(sandbox)
            self._store(sandbox)
        except SandboxLost:
            if self._host.disk_stops.pop(sandbox.id, None):
                raise Unavailable(
                    "The host's disk is full; ask the operator to make room."
                ) from None
            if sandbox.out_of_memory():
                raise OverLimit(
                    f"Installing used more than {format_size(self._memory)} of memory; raise the "
                    "task's `memory` above that."
                ) from None
            raise
        finally:
            sandboxes.remove(sandbox.id)

    def _install(self, sandbox: Sandbox) -> None:
        declared = self._declared
        sources = (url.encode() for url in (self._index, self._registry) if url)
        named = destinations_in([*sources, *declared.texts()])
        with closing(BuildGateway(self._ctx, self._attempt, declared.secrets, named)) as gateway:
            network = gateway.serve(sandbox.id, sandbox.gateway_socket)
            sandbox.send_files("skill", skills.entries([*declared.files(), *self._frozen()]))
            sandbox.send_files("notes", skills.entries([self._plan(gateway)]))
            sandbox.set_token(gateway.new_token())
            no_gates = Gates(pipe_to_shell="allow")
            sandbox.start(Job(_ARGV, network.env, network.ca_pem, network.ports, no_gates))
            try:
                code = self._follow(sandbox, gateway)
            finally:
                gateway.close()  # It has counted every request only now.
                self.requests_sent = gateway.requests.summary()
        output, seen = self.log.tail, gateway.requests
        for denial in list(seen.denials)[:_SHOWN]:
            self.log.say(f"Midwatch denied {denial.request} ({denial.reason}).")
        self.log.flush()
        if code:
            reasons = {denial.request: denial.reason for denial in seen.denials} | seen.faults
            raise Invalid(failures.explain(output, code, _refusal(reasons)))

    def _follow(self, sandbox: Sandbox, gateway: BuildGateway) -> int:
        began = polled = renewed = time.monotonic()
        offset = acknowledged = 0
        for event in sandbox.events():
            if isinstance(event, Exited):
                return event.code
            if isinstance(event, Output):
                self.log.write(event.data)
                offset = event.end_offset
            if (now := time.monotonic()) - polled < _POLL_SECONDS:
                continue
            polled = now
            self.log.flush()
            if offset > acknowledged:
                sandbox.acknowledge(acknowledged := offset)
            if now - renewed > self._ctx.settings.token_ttl / 3:
                sandbox.set_token(gateway.new_token())
                renewed = now
            self._check_limits(sandbox, timedelta(seconds=now - began))
        raise SandboxLost("The sandbox stopped answering.")

    def _check_limits(self, sandbox: Sandbox, elapsed: timedelta) -> None:
        with self._ctx.db.read() as tx:
            builds.check_allowed(tx, builds.fence(tx, self._attempt))
        if sandbox.disk_used() > self._disk:
            raise collection.too_large(self._disk)
        if elapsed > builds.TIMEOUT:
            raise OverLimit(
                f"Installing took over {format_duration(builds.TIMEOUT)}; declare packages that "
                "come prebuilt, or have the operator build them into an `image`."
            )

    def _plan(self, gateway: BuildGateway) -> SkillFile:
        login, shown = self._declared.login, ("kind", "file", "lock", "own_index", "extra_index")
        plan = {
            "parts": {
                name: {key: getattr(part, key) for key in shown}
                for name, part in self._declared.parts.items()
            },
            "index": self._index,
            "registry": self._registry,
            "login": login,
            "login_hosts": gateway.hosts_of(login) if login else [],
            "user": unquote(urlsplit(self._index or "").username or "__token__"),
        }
        return SkillFile("plan.json", json.dumps(plan).encode())

    def _frozen(self) -> list[SkillFile]:
        """For another platform, the files that make the installers choose the same versions."""
        with self._ctx.db.read() as tx:
            earlier = requests.ready(tx, self._attempt.tenant_id, self._build.key)
            if self._build.cause is not Cause.IMAGE or not earlier:
                return []
            packages = environments.details(tx, earlier[0]).packages
        pins = (f"{p['name']}=={p['version']}\n" for p in packages if p["ecosystem"] == "python")
        files = [SkillFile("frozen/constraints.txt", "".join(pins).encode())]
        store = Store(self._ctx, self._attempt.tenant_id)
        for folder in ("node", "programs"):
            for path in (f"{folder}/package.json", f"{folder}/package-lock.json"):
                node = find(store.trees, earlier[0].root or EMPTY, path.encode())
                if node and node.kind is Kind.FILE and node.size < _MAX_LOCK:
                    files.append(SkillFile(f"frozen/{path}", b"".join(store.reader.content(node))))
        return files

    def _store(self, sandbox: Sandbox) -> None:
        ctx, sandboxes = self._ctx, self._host.sandboxes
        packages = collection.packages(sandbox)
        platform = sandboxes.layers.platform(sandbox.image_id)
        self.log.say(f"Storing {pluralize(len(packages), 'package')}.")
        with Store(ctx, self._attempt.tenant_id, self._tier.storage) as store:
            root, digest, left_out = collection.tree(sandbox, store, self._disk)
            for path in left_out[:_SHOWN]:
                self.log.say(f"Left out {path}, which an environment cannot hold.")
            files = pluralize(root.files, "file")
            self.log.say(f"They have {files} and take {rounded_size(root.size)}.")
            result = {"root": root, "digest": digest, "platform": platform}
            with store.recording() as tx:
                build = builds.fence(tx, self._attempt)
                build = builds.succeed(ctx, tx, build, packages, self.requests_sent, **result)
        with suppress(Unavailable):  # Otherwise the first run makes the layer.
            layers.ensure(ctx, sandboxes, build, sandbox.image_id)


def _refusal(reasons: dict[str, str]) -> str | None:
    """What the gateway did that may have caused a failure, from the reason for each request."""
    for request, reason in reasons.items():
        if reason in _UNREACHABLE:
            return f"{request} {_UNREACHABLE[reason]}."
    for request, reason in reasons.items():
        return (
            f"Midwatch denied {request} ({reason}): an installer may only download, from public "
            "hosts and from those that the declaration names."
        )
    return None
