"""Runs the program of a task that has `agent`, and prints only its final answer.

The arguments are the program's command. The variables are those of `runner_variables` in
midwatch/model/runs/agent_job.py. It runs as a script, so it imports nothing of Midwatch.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

_SKILL = Path("/skill")
_SKILL_NAME = re.compile(r"""^name:\s*["']?([\w-]{1,64})["']?\s*$""", re.MULTILINE)
_MAX_INDEX = 4000
_MAX_CAUSE = 400


class _Runner:
    def __init__(self, plan: dict[str, Any]) -> None:
        self._plan, self._title = plan, plan["title"]
        self._answer, self._done, self._turns = "", False, 0
        self._error: str | None = None
        self._out_of_turns = False

    def run(self, argv: list[str], prompt: str) -> None:
        with tempfile.TemporaryFile() as file:
            file.write(prompt.encode())
            file.seek(0)
            try:
                program = subprocess.Popen(
                    argv, stdin=file, stdout=subprocess.PIPE, start_new_session=True
                )
            except OSError as error:
                self._fail("error", f"{self._title} could not be started: {error}")
        for line in program.stdout or ():
            self._read(line)
            if self._out_of_turns:
                os.killpg(program.pid, signal.SIGKILL)
                self._fail("max_turns", f"{self._title} used up its turns")
        self._finish(program.wait())

    def _read(self, line: bytes) -> None:
        try:
            event = json.loads(line)
        except ValueError:
            return _say(line.decode(errors="replace").rstrip())
        for rule in self._plan["events"]:
            when = rule["when"].items()
            if all(re.fullmatch(pattern, _at(event, path), re.DOTALL) for path, pattern in when):
                return self._apply(rule["means"], _at(event, rule["text"]) if rule["text"] else "")
        return None

    def _apply(self, means: str, text: str) -> None:
        if means == "note":
            _say(f"{self._title}: {text}")
        elif means == "error":
            self._error = text
        elif means in ("answer", "done"):
            self._answer, self._done = text or self._answer, means == "done"
        else:
            self._turns += 1
            limit = self._plan["max_turns"] or self._turns
            self._out_of_turns = means == "max_turns" or self._turns > limit

    def _finish(self, code: int) -> None:
        if self._error is not None:
            self._fail("error", f"{self._title} failed: {self._error}")
        if code or not self._done:
            self._fail(
                "error",
                f"{self._title} exited with {code} before it had finished; its log may say why",
            )
        sys.stdout.buffer.write(f"{self._answer.rstrip()}\n".encode(errors="replace"))
        sys.stdout.flush()
        # A model may put a sentence first, or make the words bold.
        words = re.escape(self._plan["gave_up"].rstrip(":"))
        if found := re.search(rf"^[ #*_`>]*{words}\b[:*_`\s]*(.*)", self._answer, re.MULTILINE):
            self._fail("gave_up", f"{self._title} gave up: {found[1] or 'it gave no reason'}")

    def _fail(self, kind: str, cause: str) -> NoReturn:
        _say(f"midwatch: {' '.join(cause.replace('midwatch: ', '').split())[:_MAX_CAUSE]}")
        sys.exit(self._plan["codes"][kind])


def main() -> None:
    plan, instructions, prompt = (
        os.environ.pop(f"MIDWATCH_AGENT_{name}") for name in ("PLAN", "INSTRUCTIONS", "PROMPT")
    )
    settings = json.loads(plan)
    more = [*_offer_skills(Path(settings["skills"]).expanduser()), *_file_index()]
    instructions = "\n".join([instructions, *more])
    marker = settings["marker"]
    argv = [
        word.removesuffix(marker) + instructions if word.endswith(f"={marker}") else word
        for word in sys.argv[1:]
    ]
    _Runner(settings).run(argv, prompt)


def _offer_skills(folder: Path) -> Iterator[str]:
    """Put the task's skill, or each of several in it, where the program looks for skills."""
    names = []
    for pattern in ("SKILL.md", "*/SKILL.md", "skills/*/SKILL.md"):
        for file in sorted(_SKILL.glob(pattern)):
            # Codex cannot read one with a byte-order mark.
            data = file.read_bytes()
            encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
            text = data.decode(encoding, errors="replace").replace("\r\n", "\n")
            named = _SKILL_NAME.search(text)
            offered = folder / (named[1] if named else file.parent.name)
            with suppress(FileExistsError):
                offered.mkdir(parents=True)
                (offered / file.name).write_bytes(text.encode())
                for other in set(file.parent.iterdir()) - {file}:
                    (offered / other.name).symlink_to(other)
                names.append(f"{offered.name} ({file})")
    if names:
        yield f"The user gave you these skills for this task: {', '.join(names[:30])}."
    elif any(_SKILL.glob("*")):
        yield f"The user gave you the read-only files in {_SKILL} for this task."


def _file_index() -> Iterator[str]:
    with suppress(KeyError, OSError), open(os.environ["MIDWATCH_FILE_INDEX"], "rb") as file:
        start = file.read(_MAX_INDEX).decode(errors="replace").rpartition("\n")[0]
        which = "begins" if file.read(1) else "is"
        yield f"The file index {which}:\n{start}" if start else "The file index is empty."


def _at(event: Any, path: str) -> str:
    for key in path.split("."):
        event = event.get(key) if isinstance(event, dict) else None
    return event if isinstance(event, str) else "" if event is None else json.dumps(event)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
