"""`check` and `schema`, and the command line's own help. None of it needs a server."""

import json
import os
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import jsonschema_rs
import pytest
import typer
import yaml

from midwatch.cli.main import app
from midwatch.client.taskfile import load_task_file
from midwatch.model.task import TaskSpec
from midwatch.model.taskfile.schema import task_file_schema
from tests.support.cli import PROGRAM, Cli

# Each line that ends in a comment has one error, whose message has those words.
WRONG = """\
x-base: &base
  memory: 1MiB                  # too small
version: 2                      # unknown key `version`
tasks:
  first:
    <<: *base
    comand: x                   # nearest known key is `command`
    timeout: 30                 # not a duration
    retries: 1
    retries: 2                  # given twice
    allow:
      - {a: b}                  # each entry of `allow` must be text, not a mapping
      - ftp://a.test            # unknown scheme
      - b.test
      - GET https://10.0.0.1/x  # names an address
    deny:
      - {request: a.test, bdy: x}  # nearest known key is `body`
      - c.test?x                # has a query
    env:
      MIDWATCH_A: x             # prefix is reserved
      MIDWATCH_B: x             # prefix is reserved
    schedule: 61 * * * *        # minute
    timezone: Mars/Olympus      # Mars/Olympus
    deliver:
      files: [out/*, ../x]      # not in the workspace
    write: [out/*]              # is a pattern
  second:
    <<: *base
    command: x
    skill: ./nowhere            # is not a folder
    schedule: 0 3 * * *
    timzone: UTC                # nearest known key is `timezone`
  third:
    command: x
    skill: ./code
    dependencies:
      python: absent.txt        # absent.txt
  one-off-1: {command: x}       # reserved
  fourth: [x]                   # must be a mapping, not a list
  a: {command: x, after: b}     # forms a cycle
  b: {command: x, after: a}
"""


@pytest.fixture
def offline(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/run.py").write_text("")
    return Cli(tmp_path, {})


def test_check_reports_every_error_once_with_its_line(offline):
    (offline.folder / "midwatch.yaml").write_text(WRONG)
    found = offline("check", json=True, code=1)
    expected = [
        (number, line.partition("  # ")[2])
        for number, line in enumerate(WRONG.splitlines(), 1)
        if "  # " in line
    ]
    assert [error["line"] for error in found["errors"]] == [number for number, _ in expected]
    for error, (_, words) in zip(found["errors"], expected, strict=True):
        assert words in error["message"]
    printed = offline("check", code=1)
    assert printed.stdout.startswith("midwatch.yaml, line 2: `memory` is too small")
    assert printed.stderr == f"midwatch.yaml has {len(expected)} errors.\n"


def test_check_warns_of_what_may_be_a_mistake_and_passes(offline):
    (offline.folder / "code/requirements.txt").write_text("pandas")
    (offline.folder / "jobs.yaml").write_text(
        "tasks:\n  fetch:\n    command: python3 /skill/run.py && sh /skill/rum.py\n"
        "    skill: code\n  report: {command: x, after: fetsh}\n"
    )
    found = offline("check", "jobs.yaml", json=True)
    assert (found["ok"], found["tasks"], found["errors"]) == (True, ["fetch", "report"], [])
    absent, undeclared, misspelt = (warning["message"] for warning in found["warnings"])
    assert "/skill/rum.py, which the skill does not have; did you mean /skill/run.py?" in absent
    assert "requirements.txt, which is not installed" in undeclared
    assert "did you mean fetch?" in misspelt
    assert "There is no file midwatch.yaml" in offline("check", code=1).stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("command: {run: x}", "`command` must be text or a list, not a mapping"),
        ("workspace: [a, b]", "`workspace` must be text, not a list"),
        ("env: {A: [1]}", "`env.A` must be text, not a list"),
        ("gates: ask", "`gates` must be a mapping, not 'ask'; write it like {install: ...}"),
        ("timeout: [1m]", "`timeout` must be one value, not a list; write it like 90s"),
        ("deny: [[a]]", "each entry of `deny` must be text or a mapping, not a list"),
        ("skill: [a]", "`skill` must be one folder, not a list"),
    ],
)
def test_a_value_of_the_wrong_shape_gets_a_message_about_its_shape(tmp_path, line, message):
    command = "" if line.startswith("command") else "    command: x\n"
    (tmp_path / "f.yaml").write_text(f"tasks:\n  t:\n    {line}\n{command}")
    [error] = load_task_file(tmp_path / "f.yaml").errors
    assert (error.line, message in error.message, "quotes" in error.message) == (3, True, False)


def test_a_file_that_cannot_be_read_is_one_error_with_its_line(tmp_path):
    for content in (b"tasks:\n  t: [", b"tasks:\n  gr\xfc\xdfe: x"):
        (tmp_path / "f.yaml").write_bytes(content)
        assert [error.line for error in load_task_file(tmp_path / "f.yaml").errors] == [2]


def test_the_schema_takes_the_examples_and_the_short_forms_and_refuses_mistakes():
    schema = task_file_schema()
    assert schema["$defs"]["Task"]["properties"].keys() == {"skill", *TaskSpec.model_fields}
    validator = jsonschema_rs.validator_for(schema)
    examples = sorted(Path("examples").glob("*/midwatch.yaml"))
    assert len(examples) >= 3
    for path in examples:
        validator.validate(yaml.safe_load(path.read_text()))
        assert load_task_file(path).errors == []

    def accepts(keys):
        return validator.is_valid(yaml.safe_load(f"x-a: 1\ntasks: {{t: {{command: x, {keys}}}}}"))

    assert accepts("allow: a.test, write: , env: {PORT: 80, EMPTY: }, budget: 2.5, gates: ")
    for wrong in ("shedule: x", "overlap: never", "retries: 99", "env: [a]", "gates: {a: ask}"):
        assert not accepts(wrong)


def test_init_points_the_editor_at_the_schema_that_schema_prints(offline):
    offline("init", "new")
    first_line = (offline.folder / "new/midwatch.yaml").read_text().partition("\n")[0]
    named = first_line.removeprefix("# yaml-language-server: $schema=")
    assert json.loads((offline.folder / "new" / named).read_text()) == offline("schema", json=True)
    assert offline("check", "new/midwatch.yaml", json=True)["warnings"] == []


def test_help_groups_every_command_and_cuts_no_description_off(offline):
    shown = offline("--help", env={"COLUMNS": "60"}).stdout
    assert {"Get started", "Write tasks"} <= set(re.findall(r"(?m)^(\w.*):$", shown))
    assert "Other:" not in shown, "List each new command in midwatch/cli/help.py."
    assert (
        "..." not in shown.partition("\n")[2] + offline("files", "--help").stdout.partition("\n")[2]
    )
    for name, command in typer.main.get_command(app).commands.items():
        first_sentence = re.split(r"\.(?:\s|$)", command.help)[0]
        assert "".join(f"{name}{first_sentence}.".split()) in "".join(shown.split())
    assert offline("--version").stdout == f"midwatch {version('midwatch')}\n"


def test_bash_completes_commands_and_options(offline):
    script = offline("completion", "bash").stdout

    def completed(words):
        line = f"COMP_WORDS=(midwatch {words}); COMP_CWORD={len(words.split())}"
        program = f'{script}\n{line}; _midwatch_completion midwatch; echo "${{COMPREPLY[@]}}"'
        env = os.environ | {"PATH": f"{PROGRAM.parent}:{os.environ['PATH']}"}
        return subprocess.check_output(["bash", "-c", program], env=env, text=True).split()

    assert sorted(completed("app")) == ["apply", "approve"]
    assert completed("apply --pr") == ["--prune"]
