"""`deliver`: which of a run's files are sent, and in what form."""

import re
from collections.abc import Mapping

from midwatch.model.errors import Invalid
from midwatch.model.files.globs import Globs
from midwatch.model.files.scope import Scope, is_protected
from midwatch.model.files.tree import Node
from midwatch.model.task import TaskSpec
from midwatch.model.units import KiB, MiB

MAX_FILES = 20
MAX_ATTACHED = 10 * MiB  # All of one message's attachments. Common mail servers take that much.
MAX_TEXT = 64 * KiB

_TEXT_SUFFIXES = (".md", ".markdown", ".txt")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def check_task(spec: TaskSpec) -> None:
    if spec.deliver is None:
        return
    Globs("deliver.files", spec.deliver.files)
    if not (spec.deliver.files or spec.deliver.output):
        raise Invalid("`deliver` names nothing to send; give it `files`, or `output: true`.")
    for text in spec.deliver.files:
        if is_protected(text.encode()):
            raise Invalid(f"{text!r} is protected, and never sent; remove it from `deliver`.")


def files_to_send(
    spec: TaskSpec, written: Mapping[bytes, Node], existing: Mapping[bytes, Node]
) -> list[bytes]:
    """In the order of the task's globs, with what the run wrote first within each."""
    scope = Scope(spec)
    candidates = [*written, *(path for path in existing if scope.sees(path, folder=False))]
    sendable = [
        p for p in candidates if (written.get(p) or existing[p]).size and not is_protected(p)
    ]
    globs = [Globs("deliver.files", [text]) for text in spec.deliver.files] if spec.deliver else []
    return list(dict.fromkeys(path for glob in globs for path in filter(glob.match, sendable)))


def is_message(path: str, size: int) -> bool:
    return path.lower().endswith(_TEXT_SUFFIXES) and size <= MAX_TEXT


def plain(text: str) -> str:
    """Without colours and other terminal codes. All that a reader needs stays as it is."""
    return _TERMINAL_CODES.sub("", text).strip()
