"""`expect` and `skip_on_exit`: whether a job that has ended did what its task is for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from midwatch.model.errors import Invalid
from midwatch.model.files import paths
from midwatch.model.files.entry import Kind
from midwatch.model.files.globs import Globs
from midwatch.model.files.tree import Change, Node, same_content
from midwatch.model.network.rules import compile_pattern, parse_rule
from midwatch.model.runs.run import Outcome, Reason, Status
from midwatch.model.task import TaskSpec
from midwatch.model.units import KiB

NO_ANSWER = 0  # In place of a status: the request was denied, or the server did not answer.

_SHOWN = 5
_OVERLAP = 64 * KiB  # A match that spans lines is found if it is no longer than this.
_MAX_LINE = 16 * _OVERLAP


def check_task(spec: TaskSpec) -> None:
    Globs("expect.changed", spec.expect.changed)
    for text in spec.expect.requests:
        if parse_rule(text).scheme == "tcp":
            raise Invalid(f"{text!r} is raw TCP, which has no status; expect an HTTP request.")
    if spec.expect.output is not None:
        compile_pattern(spec.expect.output, "output pattern")
    if spec.gates.commit == "ask" and spec.sync == "live":
        raise Invalid("`sync` is live, so no commit can wait at `gates.commit`; keep one of them.")


def skipped_if_asked(spec: TaskSpec, outcome: Outcome) -> Outcome:
    if outcome.reason is not Reason.EXIT_CODE or outcome.exit_code != spec.skip_on_exit:
        return outcome
    message = f"The job exited with {outcome.exit_code}, which means that it had nothing to do."
    return Outcome(Status.SKIPPED, Reason.NOTHING_TO_DO, message, outcome.exit_code)


def written_files(changes: Iterable[Change]) -> dict[bytes, Node]:
    """The files with new content. One that was touched, or written the same again, has none."""
    return {
        path: after
        for path, before, after in changes
        if after and after.kind is Kind.FILE and not same_content(before, after)
    }


def unmet_changes(expected: Sequence[str], written: Mapping[bytes, Node]) -> Iterator[str]:
    for text in expected:
        matching = list(filter(Globs("expect.changed", [text]).match, written))
        if any(written[path].size for path in matching):
            continue
        if matching:
            seen = f"it left {_listed(matching)} empty"
        else:
            seen = f"it changed only {_listed(list(written))}" if written else "it changed no file"
        yield f"It was expected to change {text}, but {seen}."


def unmet_requests(expected: Sequence[str], statuses: Mapping[str, int]) -> Iterator[str]:
    for text in expected:
        if (status := statuses.get(text)) is None:
            yield f"It was expected to send {text}, but sent no such request."
        elif status == NO_ANSWER:
            yield f"It was expected to send {text}, but that was denied or got no answer."
        elif not is_success(status):
            yield f"It was expected to send {text}, but that was answered with {status}."


def unmet_output(expected: str, output: Iterable[bytes]) -> Iterator[str]:
    """`^` and `$` match at each line. The output may be too large to hold in memory."""
    pattern, window = compile_pattern(f"(?m){expected}", "output pattern"), b""
    for piece in _joined(output, _MAX_LINE):
        window = (window + piece).replace(b"\r\n", b"\n")
        if len(window) > _MAX_LINE:
            whole_lines = window[: window.rfind(b"\n") + 1] or window
            if pattern.search(whole_lines):
                return
            start = window.rfind(b"\n", -_MAX_LINE // 2, -_OVERLAP) + 1
            window = window[start or -_OVERLAP :]
    if not pattern.search(window):
        seen = "its log has no such text" if window else "it printed nothing"
        yield f"It was expected to print {expected!r}, but {seen}."


def failed(unmet: Sequence[str]) -> Outcome:
    more = f" {len(unmet) - _SHOWN} more did not hold." if len(unmet) > _SHOWN else ""
    return Outcome(Status.FAILED, Reason.EXPECTATION, " ".join(unmet[:_SHOWN]) + more, 0)


def is_success(status: int) -> bool:
    return 200 <= status < 300


def with_statuses(known: Mapping[str, int], more: Mapping[str, int]) -> dict[str, int]:
    """For each expected request, its success if it had one, and otherwise its latest status."""
    return {**known, **more} | {text: code for text, code in known.items() if is_success(code)}


def _joined(pieces: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Pieces of at least that size, so that a window is not copied for each small one."""
    buffer = bytearray()
    for piece in pieces:
        buffer += piece
        if len(buffer) >= size:
            yield bytes(buffer)
            buffer.clear()
    yield bytes(buffer)


def _listed(found: Sequence[bytes]) -> str:
    more = f" and {len(found) - _SHOWN} more" if len(found) > _SHOWN else ""
    return ", ".join(paths.to_text(path)[:200] for path in found[:_SHOWN]) + more
