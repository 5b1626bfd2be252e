"""The workflow's details in Temporal's UI: where the run stands, and what it printed last."""

from textwrap import indent

from temporalio import workflow

from midwatch.model.runs.activity_io import NextAction


class Display:
    def __init__(self) -> None:
        self._run_id: str | None = None
        self.tail = ""

    def step(self, attempt: int, summary: str) -> None:
        self._show("running", f"Attempt {attempt}: {summary}.")

    def next_action(self, action: NextAction) -> None:
        self._run_id = action.run_id
        status = "running" if action.placement else "waiting" if action.run_id else "ignored"
        self._show(action.record["status"] if action.record else status, action.summary)

    def _show(self, status: str, summary: str) -> None:
        parts = [f"**{status}**", _verbatim(summary)]
        if self.tail.strip():
            parts += ["Last lines of output:", _verbatim(self.tail)]
        if self._run_id:
            parts.append(
                f"All of it: `midwatch show {self._run_id}`, `midwatch logs {self._run_id}`"
            )
        workflow.set_current_details("\n\n".join(parts))


def _verbatim(text: str) -> str:
    """An indented block, since the text could close a fenced one."""
    return indent(text.strip("\n"), "    ", lambda _line: True)
