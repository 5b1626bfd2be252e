"""Task files, as people type and save them."""

import codecs
from datetime import timedelta
from decimal import Decimal

import pytest

from midwatch.client.taskfile import read_skill, read_task_file
from midwatch.model.errors import Invalid, OverLimit
from midwatch.model.task import TaskSpec
from midwatch.model.taskfile.parse import parse_task_file
from midwatch.model.taskfile.validate import digest_of

CLEAN = """\
tasks:
  report:
    command: |
      echo Grüße
      date
    allow:
      - api.example.test
    env: {AT: 17:45, COUNTRY: NO, SWITCH: on, VERSION: 1.10, AGENT: 007, VOID: null, EMPTY: }
    guardrails: {files: off, prompt: yes}
    budget: 2.50
    timeout: 1h30m
"""


def spec_of(*lines):
    text = "tasks:\n  t:\n    command: x\n" + "".join(f"    {line}\n" for line in lines)
    return parse_task_file(text, "f.yaml")["t"].spec


def test_values_stay_the_text_that_was_typed():
    spec = parse_task_file(CLEAN, "f.yaml")["report"].spec
    assert spec.env == {
        "AT": "17:45",
        "COUNTRY": "NO",
        "SWITCH": "on",
        "VERSION": "1.10",
        "AGENT": "007",
        "VOID": "null",
        "EMPTY": "",
    }
    assert (spec.guardrails.files, spec.guardrails.prompt) == ("off", True)
    assert (spec.budget, spec.timeout) == (Decimal("2.50"), timedelta(minutes=90))


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.rstrip().encode(),
        f"---\n# Nightly\n\n{CLEAN}---\n".encode(),
        CLEAN.replace("allow:\n      - ", "allow: ").encode(),
        (CLEAN + "    retries:\n    skill: ~\n").encode(),
    ],
)
def test_a_file_as_it_is_really_saved_reads_like_a_clean_one(tmp_path, saved):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    (tmp_path / "saved.yaml").write_bytes(saved)
    assert read_task_file(tmp_path / "saved.yaml") == read_task_file(tmp_path / "clean.yaml")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-be"])
def test_another_encoding_without_a_byte_order_mark_is_refused(tmp_path, encoding):
    (tmp_path / "f.yaml").write_bytes(CLEAN.encode(encoding))
    with pytest.raises(Invalid, match="line 4: this is not UTF-8; save the file as UTF-8"):
        read_task_file(tmp_path / "f.yaml")


def test_a_no_break_space_inside_a_value_is_kept():
    spec = spec_of(
        "env:  # a\xa0note",
        "  A: Total:\xa010\xa0km",
        '  B: "\xa0b"',
        "  C: |",
        "    \xa0c",
        "    \xa0\xa0d:\xa0e",
    )
    assert spec.env == {"A": "Total:\xa010\xa0km", "B": "\xa0b", "C": "\xa0c\n\xa0\xa0d:\xa0e\n"}


def test_anchors_share_keys_between_tasks():
    text = (
        "x-base: &base {timeout: 1m, retries: 1}\ntasks:\n  t: {<<: *base, command: x, retries: 2}"
    )
    spec = parse_task_file(text, "f.yaml")["t"].spec
    assert (spec.timeout, spec.retries) == (timedelta(minutes=1), 2)


def test_a_blank_write_grants_nothing_rather_than_everything():
    assert (spec_of("write:").write, spec_of().write) == ((), None)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["shedule: x"], "line 4: unknown key `shedule`; the nearest known key is `schedule`"),
        (["skil: x"], "line 4: unknown key `skil`; the nearest known key is `skill`"),
        (
            ["gates:", "  instal: ask"],
            "line 5: unknown key `instal`; the nearest known key is `install`",
        ),
        (["deny:", "  - {request: a.test, bdy: x}"], "line 5: unknown key `bdy`"),
        (["retries: 1", "retries: 2"], "line 5: `retries` is given twice (first on line 4)"),
        (["timeout: 30"], "line 4: `timeout`: '30' is not a duration; write it like"),
        (["memory: 512"], "line 4: `memory`: '512' is not a size; write it like"),
        (["memory: 1MiB"], "line 4: `memory` is too small"),
        (["retries: two"], "line 4: `retries` must be a whole number"),
        (["overlap: never"], "line 4: `overlap` must be 'skip', 'queue' or 'replace'"),
        (["env: [A=1]"], "line 4: `env` must be a mapping"),
        (["env:", "  A-B: x"], "line 5: `env.A-B`: 'A-B' is not a valid variable name"),
        (["env: {MIDWATCH_DATE: x}"], "line 4: `env` has MIDWATCH_DATE"),
        (["env: {A: x}", "secrets: [A]"], "line 5: `secrets` has A, and so has `env`"),
        (["schedule: * * * * *"], "put a value that starts with * in quotes"),
        (["allow:", "  - *.example.test"], "line 5: this is not valid YAML"),
        (["allow:", "  - a.test", "  - ftp://b.test"], "line 6: "),
        (["retries:\xa01", "timeout: 1m"], "line 4: character 13 is a no-break space (U+00A0)"),
        (["\xa0\xa0retries: 1"], "line 4: character 5 is a no-break space"),
        (["env:", "  A:\xa0b"], "line 5: character 9 is a no-break space"),
        (["env: {A: b,\xa0C: d}"], "line 4: character 16 is a no-break space"),
        (["env: {A: \xa0b}"], "line 4: character 14 is a no-break space"),
        (["write:", "  -\xa0out/"], "line 5: character 8 is a no-break space"),
        (["image: a\xa0# note"], "line 4: character 13 is a no-break space"),
        (["image: |", "\xa0\xa0a"], "line 5: character 5 is a no-break space"),
        (["\tretries: 1"], "YAML takes no tabs here"),
        (['env: {A: "open}', "retries: 1"], "line 4: this is not valid YAML"),
        (["env:", "  A: !secret x"], "line 5: YAML takes a leading `!` as a tag"),
        (["env: &e {A: *e}"], "refers to itself"),
    ],
)
def test_an_error_names_line_cause_and_remedy(lines, message):
    with pytest.raises(Invalid) as caught:
        spec_of(*lines)
    assert str(caught.value).startswith("f.yaml, line ")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```yaml\ntasks: {}\n```", "remove the Markdown fence"),
        ("", "there is no `tasks:`"),
        ("report:\n  command: x", "tasks go under a top-level `tasks:`"),
        ("tasks:\n  t:\n    timeout: 1m", "line 2: `command` is missing"),
        ("tasks:\n  t:\n    command: ! grep x y", "leading `!`"),
        ("tasks:\n  t:\n    command: echo a: b", "line 3: this is not valid YAML"),
        ("tasks:\n  my task: {command: x}", "line 2: 'my task' is not a valid task name"),
    ],
)
def test_a_file_of_the_wrong_shape_is_refused(text, message):
    with pytest.raises(Invalid, match=message):
        parse_task_file(text, "f.yaml")


def test_the_digest_covers_every_key_and_the_skill_but_not_how_they_are_spelt():
    plain = digest_of(spec_of(), None)
    assert plain == digest_of(spec_of("timeout: 600s", "memory: 0.5GiB"), None)
    # Approvals are stored by digest, so no release may change it.
    assert plain == "sha256:646b6d292a3029fe25bc887d6f32418d3e76c6441aff21fefabc66eb0c731785"
    changes = ["allow: a.test", "write: []", "env: {A: b}", "gates: {install: ask}", "budget: 0"]
    digests = {plain, digest_of(spec_of(), "ab"), *(digest_of(spec_of(c), None) for c in changes)}
    assert len(digests) == len(changes) + 2
    spec = parse_task_file(CLEAN, "f.yaml")["report"].spec
    stored = TaskSpec.model_validate(spec.model_dump(mode="json"))
    assert digest_of(stored, None) == digest_of(spec, None)


def test_a_skill_leaves_out_caches_and_never_follows_a_link_out_of_its_folder(tmp_path):
    skill = tmp_path / "skill"
    for name in ("run.py", "lib/a.py", ".git/HEAD", "lib/__pycache__/a.pyc", "data/big.csv"):
        (skill / name).parent.mkdir(parents=True, exist_ok=True)
        (skill / name).write_text("x")
    (skill / ".midwatchignore").write_text("data/\r\n")
    (skill / "run.py").chmod(0o755)
    (skill / "alias.py").symlink_to("lib/a.py")
    assert [(file["path"], file["executable"]) for file in read_skill(skill)] == [
        (".midwatchignore", False),
        ("alias.py", False),
        ("lib/a.py", False),
        ("run.py", True),
    ]
    (tmp_path / "private").write_text("x")
    (skill / "notes").symlink_to("../private")
    with pytest.raises(Invalid, match="notes is neither a file nor a link to one within the skill"):
        read_skill(skill)


def test_a_skill_too_large_to_review_is_refused_before_it_is_read(tmp_path):
    with open(tmp_path / "model.bin", "wb") as file:
        file.truncate(2**34)
    with pytest.raises(OverLimit, match="move data to a workspace"):
        read_skill(tmp_path)


@pytest.mark.parametrize("anchored", ["x" * 100_000, "[" + "a," * 1000 + "]"], ids=["text", "list"])
def test_aliases_that_stand_for_too_much_are_refused(anchored):
    text = f"x-big: &big {anchored}\ntasks:\n  a:\n    command:\n" + "      - *big\n" * 30_000
    with pytest.raises(Invalid, match=r"line \d+: .* over the limit of 1,000,000 values or 64MiB"):
        parse_task_file(text, "f.yaml")


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "f.yaml", "wb") as file:
        file.truncate(100 * 2**30)
    with pytest.raises(Invalid, match="over a task file's limit of 16MiB"):
        read_task_file(tmp_path / "f.yaml")
