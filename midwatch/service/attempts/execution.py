"""`execute`: starts the job, or finds it running, and supervises it until it ends."""

import time
from contextlib import suppress
from datetime import datetime, timedelta

from midwatch.model.errors import SandboxLost, Unavailable
from midwatch.model.runs import agent_job, outcomes, tries
from midwatch.model.runs.activity_io import Execution
from midwatch.model.runs.environment import date_in, job_environment
from midwatch.model.runs.run import Attempt, Outcome, Reason, Status
from midwatch.records import attempts, disk_needs, runs, tasks
from midwatch.records import gates as gate_rows
from midwatch.sandbox.types import Ask, Exited, Job, Output
from midwatch.sandbox_image import layout
from midwatch.service.attempts import losses, syscalls, terminal
from midwatch.service.attempts.event_reader import EventReader
from midwatch.service.attempts.executor import Executor
from midwatch.service.attempts.steps import StepState, sandbox_of, step
from midwatch.service.background import in_background
from midwatch.service.billing import model_spend, tiers
from midwatch.service.logs import LogWriter
from midwatch.service.runs import gates, lifecycle
from midwatch.service.sync.live import live
from midwatch.telemetry import metrics

_AGENT_RUNNER = ("/usr/bin/python3", "-I", "-S", f"{layout.PROGRAMS}/agent_runner.py")
_POLL_SECONDS = 0.2  # How often the run's row is read for control commands.
_SEEN_EVERY = timedelta(seconds=5)
_TERM_GRACE_SECONDS = 5
_STOP_TIMEOUT_SECONDS = 20
# After a reattach, the time allowed for learning that the job has already ended. Otherwise the
# time without a worker would count toward its timeout and its bill.
_CATCH_UP = timedelta(seconds=1)


def execute(host: Executor, attempt: Attempt) -> Execution:
    with step(host, attempt, "execute") as state:
        try:
            return _JobSupervisor(host, attempt, state).run()
        finally:
            host.progress.pop(attempt, None)


class _JobSupervisor:
    def __init__(self, host: Executor, attempt: Attempt, state: StepState) -> None:
        self._host, self._ctx, self._attempt = host, host.ctx, attempt
        self._run, self._row = state.run, state.row
        with self._ctx.db.read() as tx:
            self._spec = tasks.spec_of(tx, state.run)
            self._disk_need = disk_needs.get(tx, state.run)
        self._ending: tuple[Outcome, datetime | None] | None = None
        self._disk = tiers.tier_named(self._ctx, state.run.tier or "").disk
        self._sandbox = sandbox_of(host, state.row)
        self._log = LogWriter(self._ctx, attempt, promptly=state.run.shell is not None)
        self._events = EventReader(self._ctx.now)
        self._asks: dict[int, str] = {}  # The gate at which each of the guest's questions waits.
        self._reattached = state.row.started_at is not None
        self._followed_since: datetime | None = None
        self._renew_at = self._ctx.now() if self._reattached else self._first_renewal()
        self._give_up_at: float | None = None

    def run(self) -> Execution:
        try:
            if not self._start():
                return Execution(self._run.stop or Outcome(Status.CANCELLED), has_files=False)
            with (
                syscalls.recording(self._ctx, self._attempt, self._sandbox),
                live(self._ctx, self._attempt, self._sandbox),
                terminal.attached(self._ctx, self._run, self._sandbox),
            ):
                self._sandbox.start(self._job)
                outcome = self._follow()
            has_files = outcome.reason not in (Reason.DISK_LIMIT, Reason.PLATFORM)
        except SandboxLost as error:
            lost = losses.diagnose(self._host, self._attempt, error)
            outcome, has_files = self._end(lost), False
            if outcome.status is Status.SUCCEEDED:  # Its files were lost with the sandbox.
                losses.record(self._host, self._attempt, outcome := lost)
        self._log.finish()
        return Execution(outcome, has_files, self._tail_for_temporal())

    def _start(self) -> bool:
        """Start the clock, unless the run was told to stop first. A pause holds it here."""
        sandbox = self._sandbox
        network = self._host.gateway.open(self._attempt, sandbox.id, sandbox.gateway_socket)
        run, spec = self._run, self._spec
        date = run.logical_date or date_in(spec.timezone, run.logical_time or run.queued_at)
        env = network.env | job_environment(
            spec, run.id, self._attempt.number, run.params, run.logical_time, date, run.has_event
        )
        argv = spec.argv
        if spec.agent:
            argv, env = [*_AGENT_RUNNER, *argv], env | agent_job.runner_variables(spec, env)
        if run.shell:
            argv, env = tries.SHELL, env | tries.shell_variables(run.shell, argv)
        self._job = Job(argv, env, network.ca_pem, network.ports, spec.gates)
        self._renew_token()  # Before the clock starts, since it may wait for the database.
        while self._row.started_at is None:
            with self._ctx.db.write(run.tenant_id) as tx:
                self._run, now = runs.fence(tx, self._attempt), self._ctx.now()
                if self._run.stop:
                    return False
                if self._run.status is Status.RUNNING:
                    lifecycle.job_started(tx, self._run, now)
                    self._row = attempts.get(tx, self._attempt)
                    if self._run.started_at is None:
                        delay = now - (run.scheduled_for or run.queued_at)
                        metrics.START_DELAY.observe(delay.total_seconds())
                    break
            time.sleep(5 * _POLL_SECONDS)
        self._renew_token()
        return True

    def _tail_for_temporal(self) -> str:
        """A job may print its event, which must stay out of the history."""
        return "" if self._run.has_event else outcomes.last_lines(self._log.tail)

    def _follow(self) -> Outcome:
        polled, self._followed_since = time.monotonic(), self._ctx.now()
        if self._log.stored_offset:  # The last worker may have died before acknowledging.
            self._sandbox.acknowledge(self._log.stored_offset)
        for event in self._events.read_ahead(self._sandbox.events(self._log.offset)):
            match event:
                case Output():
                    self._log.write(event.stream, event.data, event.end_offset)
                case Ask():
                    self._ask(event)
                case Exited():
                    return self._end(self._over_disk_limit() or self._exited(event.code))
            if self._log.due and self._log.may_flush():
                self._store_log()
            if time.monotonic() - polled >= _POLL_SECONDS:
                self._poll()
                polled = time.monotonic()
        raise SandboxLost("The sandbox stopped answering; the job needs a new one.")

    def _poll(self) -> None:
        """Apply the run's control commands and enforce its limits."""
        with self._ctx.db.read() as tx:
            run, self._row = runs.fence(tx, self._attempt), attempts.get(tx, self._attempt)
            decided = {
                ask: gate
                for ask, gate_id in self._asks.items()
                for gate in gate_rows.matching(tx, id=gate_id)
                if gate.decision
            }
        self._host.progress[self._attempt] = self._tail_for_temporal()
        with suppress(Unavailable):  # The job stays supervised while the database cannot write.
            self._renew_token()
        if self._catching_up():
            return
        earlier = self._ending[0] if self._ending else self._row.outcome
        if ending := earlier or run.stop or self._over_disk_limit() or self._timed_out():
            self._stop(ending)
            return
        with suppress(Unavailable):  # With dockerd down, the next poll tries again.
            self._sandbox.resume() if run.status is Status.RUNNING else self._sandbox.pause()
        for ask, gate in decided.items():
            self._answer(ask, gate)
        if (now := self._ctx.now()) - (self._row.seen_at or now) >= _SEEN_EVERY:
            with suppress(Unavailable), self._ctx.db.write(run.tenant_id) as tx:
                runs.fence(tx, self._attempt)
                attempts.update(tx, self._attempt, seen_at=now)
                if (peak := self._sandbox.peak_disk_used) > self._disk_need:
                    disk_needs.put(tx, run, peak)

    def _stop(self, outcome: Outcome) -> None:
        if self._give_up_at is None:
            with suppress(Unavailable):  # The job is stopped all the same.
                self._try_to_end(outcome)
            self._sandbox.resume()
            grace = 0 if outcome.reason is Reason.DISK_LIMIT else _TERM_GRACE_SECONDS
            # In a thread, so that the job's last output is still read.
            in_background(lambda: self._sandbox.stop_job(grace), self._attempt.run_id)
            self._give_up_at = time.monotonic() + _STOP_TIMEOUT_SECONDS
        elif time.monotonic() > self._give_up_at:
            raise SandboxLost("The sandbox did not end its job when told to, and was removed.")

    def _end(self, outcome: Outcome) -> Outcome:
        """Waits for the database: a new supervisor would not know when the job ended."""
        while True:
            with suppress(Unavailable):
                return self._try_to_end(outcome)
            time.sleep(5 * _POLL_SECONDS)

    def _try_to_end(self, outcome: Outcome) -> Outcome:
        """Stop the clock. The first outcome stands, such as a timeout before the exit it causes."""
        unseen = self._catching_up()
        self._ending = self._ending or (outcome, None if unseen else self._job_clock())
        outcome, ended_at = self._ending
        with self._ctx.db.write(self._attempt.tenant_id) as tx:
            run = runs.fence(tx, self._attempt)
            row = attempts.get(tx, self._attempt)
            if row.outcome:
                return row.outcome
            attempts.update(tx, self._attempt, outcome=outcome, ended_at=ended_at or row.seen_at)
            disk_needs.put(tx, run, self._sandbox.peak_disk_used)
        return outcome

    def _exited(self, code: int) -> Outcome:
        if code and losses.disk_was_exhausted(self._host):
            size = max(self._sandbox.disk_used(fresh=True), self._sandbox.peak_disk_used)
            return losses.disk_full(self._host, self._attempt, size)
        # An agent may exit with 0 when its model calls are refused.
        agent = None if self._run.shell else self._spec.agent
        if (agent or code not in (0, self._spec.skip_on_exit)) and (
            refusal := model_spend.over_budget(self._ctx, self._attempt)
        ):
            return outcomes.over_budget(code, refusal)
        if agent and (failure := agent_job.failure(code, self._log.tail)):
            return failure
        if denial := self._last_denial():
            return outcomes.exited(
                code, denial.detail, unanswered=denial.decided_by == gates.TIMEOUT
            )
        return outcomes.exited(code)

    def _catching_up(self) -> bool:
        """Whether the job may have ended, at an unknown time, before this supervisor attached."""
        since = self._followed_since
        return self._reattached and (since is None or self._job_clock() < since + _CATCH_UP)

    def _job_clock(self) -> datetime:
        """Now, or when the job exited if that is still waiting among its events."""
        return self._events.exited_at or self._ctx.now()

    def _store_log(self) -> None:
        try:
            self._log.flush()
        except Unavailable:
            # Nothing is acknowledged meanwhile, so the guest agent soon blocks the job's writes.
            if self._log.overflowing:
                raise
        else:
            self._sandbox.acknowledge(self._log.stored_offset)

    def _ask(self, ask: Ask) -> None:
        gate = gates.ask(
            self._ctx, self._attempt, ask.kind, ask.detail, f"guest {ask.id}", ask.patterns
        )
        self._asks[ask.id] = gate.id
        if gate.decision:
            self._answer(ask.id, gate)

    def _answer(self, ask: int, gate: gate_rows.Gate) -> None:
        message = f"the gate `{gate.kind}` was closed by {gate.decided_by}: {gate.detail}"
        self._sandbox.answer(ask, gate.decision == "allow", message)
        del self._asks[ask]

    def _last_denial(self) -> gate_rows.Gate | None:
        with self._ctx.db.read() as tx:
            mine = {"run_id": self._attempt.run_id, "attempt": self._attempt.number}
            denied = gate_rows.matching(tx, **mine, decision="deny")
        return denied[-1] if denied else None

    def _over_disk_limit(self) -> Outcome | None:
        if self._disk is not None and self._sandbox.disk_used() > self._disk:
            return outcomes.out_of_disk(self._disk)
        return None

    def _timed_out(self) -> Outcome | None:
        over = self._row.worked(self._job_clock()) >= self._spec.timeout
        return outcomes.timed_out(self._spec.timeout) if over else None

    def _renew_token(self) -> None:
        if self._ctx.now() >= self._renew_at and self._row.outcome is None:
            renew_at = self._ctx.now() + self._renewal_period
            self._sandbox.set_token(self._host.gateway.issue(self._attempt).jwt)
            self._renew_at = renew_at

    def _first_renewal(self) -> datetime:
        if issued := self._row.steps.get("issue_token"):
            return datetime.fromisoformat(issued[0]) + self._renewal_period
        return self._ctx.now()

    @property
    def _renewal_period(self) -> timedelta:
        return timedelta(seconds=self._ctx.settings.token_ttl / 3)
