"""Model calls: admitting one under its limits, charging it, and listing those of a run."""

from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal

from midwatch.model.access import Caller, Right
from midwatch.model.billing.months import day_of, end_of, month_of
from midwatch.model.errors import Fenced
from midwatch.model.llm.budgets import (
    MAX_CALL_TIME,
    MAX_LISTED_CALLS,
    Allowance,
    LimitReached,
    ModelCall,
    MonthlySpend,
)
from midwatch.model.llm.prices import CallInfo, Spend
from midwatch.model.page import Page, page_of
from midwatch.model.runs.run import Attempt
from midwatch.model.task import TaskSpec
from midwatch.model.text.escape import visible
from midwatch.model.units import format_money, format_time
from midwatch.records import egress, model_calls, runs
from midwatch.records.database import Transaction
from midwatch.records.model_calls import CallRow
from midwatch.records.runs import Run
from midwatch.service import access
from midwatch.service.billing import quota
from midwatch.service.context import Context
from midwatch.service.notifications import outbox

_MAX_COST = Decimal(1_000_000)  # Of a run, or of a task's month; a column holds nine times that.
_LOST = (
    "A model call was under way when its worker stopped, so its cost is not counted; "
    "`midwatch calls {run}` lists it as lost."
)


@dataclass(frozen=True)
class AttemptSpending:
    """The database side of one attempt's meter."""

    ctx: Context
    attempt: Attempt
    spec: TaskSpec

    def take_over(self) -> None:
        """Close the calls that an earlier worker or attempt left open."""
        with self.ctx.db.read() as tx:
            if not model_calls.find(tx, run_id=self.attempt.run_id, basis=None):
                return
        with self.ctx.db.write(self.attempt.tenant_id) as tx:
            run = runs.fence(tx, self.attempt)
            model_calls.mark_lost(tx, run.id)
            runs.warn_once(tx, run, _LOST.format(run=run.id))

    def admit(self, info: CallInfo, *, shared: bool) -> int | LimitReached | None:
        """Open a call and return its number, unless a limit is reached. None means: ask again.

        The tenant's write lock makes the check and the opening one step for all its runs.
        """
        with self.ctx.db.write(self.attempt.tenant_id) as tx:
            run = runs.fence(tx, self.attempt)
            allowance = self._allowance(tx, run, shared)
            if reached := _limit_reached(tx, run, allowance):
                return reached
            if allowance.month and not allowance.month.has_room:
                return None
            call = self._row(model_calls.next_number(tx, run.id), info)
            model_calls.put(tx, call)
            return call.number

    def limit_reached(self) -> LimitReached | None:
        with self.ctx.db.write(self.attempt.tenant_id) as tx:
            run = runs.fence(tx, self.attempt)
            return _limit_reached(tx, run, self._allowance(tx, run, shared=False))

    def withdraw(self, number: int) -> None:
        """Remove an open call that cost nothing."""
        with suppress(Fenced), self.ctx.db.write(self.attempt.tenant_id) as tx:
            model_calls.remove(tx, runs.fence(tx, self.attempt).id, number)

    def charge(self, number: int | None, info: CallInfo, spend: Spend, *, shared: bool) -> None:
        """`number` is that from `admit`. A call with no limit has none."""
        with suppress(Fenced), self.ctx.db.write(self.attempt.tenant_id) as tx:
            run = runs.fence(tx, self.attempt)
            cost = min(spend.cost, _MAX_COST - run.model_cost)
            tokens = {"input_tokens": spend.input_tokens, "output_tokens": spend.output_tokens}
            runs.add(tx, run.id, **tokens, model_cost=cost, shared_model_cost=cost * shared)
            call = replace(
                self._row(number or model_calls.next_number(tx, run.id), info),
                input_tokens=spend.input_tokens,
                output_tokens=spend.output_tokens,
                cost=cost,
                basis="estimated" if spend.warnings else "reported",
            )
            _store(tx, call)
            month = month_of(info.time)
            spent, dearest = model_calls.month_of_task(tx, run, month)
            total = min(spent + cost, _MAX_COST)
            model_calls.set_month_of_task(tx, run, month, total, max(dearest, cost))

    def report_unmetered(self, route: str) -> None:
        message = (
            f"The job used {route}, which is not metered, so its cost is not counted and no "
            "budget stops it; `unmetered: refuse` in the task refuses such requests."
        )
        with self.ctx.db.write(self.attempt.tenant_id) as tx:
            run = runs.fence(tx, self.attempt)
            if runs.warn_once(tx, run, message) and (
                self.spec.has_budget or self._budget(run) is not None
            ):
                outbox.enqueue(
                    self.ctx,
                    tx,
                    run.tenant_id,
                    kind="unmetered",
                    title=f"{run.task} is spending outside its budget",
                    body=message,
                    run=run,
                    coalesce_key=f"unmetered:{run.task}",
                )

    def _allowance(self, tx: Transaction, run: Run, shared: bool) -> Allowance:
        billed_in = month_of(run.admitted_at or self.ctx.now())
        left = quota.shared_spend_left(self.ctx, tx, run.tenant_id, billed_in) if shared else None
        resets = day_of(end_of(billed_in))
        return Allowance(run.model_cost, self._budget(run), self._month(tx, run), left, resets)

    def _budget(self, run: Run) -> Decimal | None:
        budgets = (self.spec.budget, run.restrictions.get("budget"))
        return min((Decimal(budget) for budget in budgets if budget is not None), default=None)

    def _month(self, tx: Transaction, run: Run) -> MonthlySpend | None:
        if self.spec.monthly_budget is None:
            return None
        month = month_of(now := self.ctx.now())
        spent, dearest = model_calls.month_of_task(tx, run, month)
        open_calls = model_calls.open_calls_of_task(tx, run, now - MAX_CALL_TIME)
        resets = day_of(end_of(month))
        return MonthlySpend(self.spec.monthly_budget, spent, dearest, open_calls, resets)

    def _row(self, number: int, info: CallInfo) -> CallRow:
        run_id, model = self.attempt.run_id, visible(info.model)
        return CallRow(run_id, number, self.attempt.number, info.time, info.host, model)


def over_budget(ctx: Context, attempt: Attempt) -> str | None:
    """Why a model call of this run was refused, if a spending limit did that."""
    with ctx.db.read() as tx:
        return egress.get(tx, attempt.run_id).over_budget


def calls(
    ctx: Context, caller: Caller, tenant_name: str, run_id: str, after: int, limit: int
) -> Page[ModelCall]:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        rows = model_calls.page(tx, runs.named(tx, tenant.id, run_id), after, limit + 1)
    page = page_of(rows, limit, lambda row: str(row.number))
    return {"items": [_view(row) for row in page["items"]], "next": page["next"]}


def _limit_reached(tx: Transaction, run: Run, allowance: Allowance) -> LimitReached | None:
    """The first refusal is stored, so that a job that then fails gets the reason `budget`."""
    if (reached := allowance.limit_reached()) and egress.get(tx, run.id).over_budget is None:
        egress.put(tx, run.id, over_budget=reached.message)
    return reached


def _store(tx: Transaction, call: CallRow) -> None:
    """Past the limit, add the call to the last one that is listed."""
    if call.number > MAX_LISTED_CALLS:
        last = model_calls.newest_ended(tx, call.run_id)
        if last and last.number >= MAX_LISTED_CALLS:
            model_calls.remove(tx, call.run_id, call.number)
            call = replace(
                last,
                model="(this and all later calls)",
                input_tokens=last.input_tokens + call.input_tokens,
                output_tokens=last.output_tokens + call.output_tokens,
                cost=last.cost + call.cost,
            )
    model_calls.put(tx, call)


def _view(row: CallRow) -> ModelCall:
    return {
        "time": format_time(row.time),
        "host": row.host,
        "model": row.model,
        "input_tokens": row.input_tokens,
        "output_tokens": row.output_tokens,
        "cost_usd": format_money(row.cost),
        "basis": row.basis or "lost",
        "attempt": row.attempt,
    }
