"""The pure rules: paths, scope, ignoring and guardrails."""

import hashlib
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from midwatch.model.errors import Invalid
from midwatch.model.files import guardrails, paths
from midwatch.model.files.entry import Kind
from midwatch.model.files.ignore import Ignore
from midwatch.model.files.scope import Scope, check_task, is_protected
from midwatch.model.files.tree import Node
from midwatch.model.task import TaskSpec

PIECES = st.sampled_from([b"\\", b"x", b"5c", b"ff", b"\xff", b"\xc3", b"\xa9", b"\n"])


@settings(max_examples=300)
@given(st.lists(PIECES, min_size=1, max_size=8).map(b"".join))
@example(b"\\\xff")
def test_any_name_survives_as_text(name):
    assert paths.from_text(paths.to_text(name).encode().decode()) == name


@pytest.mark.parametrize(
    ("path", "copy"),
    [
        (b"d/a.txt", b"d/a.conflict-r1.txt"),
        (b"Makefile", b"Makefile.conflict-r1"),
        (b".bashrc", b".bashrc.conflict-r1"),
        (b"v1.2/notes", b"v1.2/notes.conflict-r1"),
        ("é".encode() * 125 + b".txt", "é".encode() * 119 + b".conflict-r1.txt"),
    ],
)
def test_a_conflict_copy_keeps_its_extension_and_fits(path, copy):
    assert paths.conflict_copy_name(path, "r1") == copy


@pytest.mark.parametrize(
    "path",
    [".env", "a/b/.ENV.local", ".Ssh/config", "x/.aws/a/b", ".netrc", ".\u017fsh/id", ".env/bin"],
)
def test_protected(path):
    assert is_protected(path.encode())


@pytest.mark.parametrize(
    "path", [".env.example", "a/.ENV.Sample", ".env.prod.template", ".envrc", "my.env", "ssh/x"]
)
def test_not_protected(path):
    assert not is_protected(path.encode())


@pytest.mark.parametrize("root", ["out", "out/", "./out", "/workspace/out/", "out//"])
def test_a_root_may_be_spelt_in_any_usual_way(root):
    scope = Scope(TaskSpec(command="true", write=[root]))
    assert [scope.refusal(p) for p in (b"out", b"out/a/b", b"outside")] == [
        None,
        None,
        "not_writable",
    ]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"read": ["../x"]}, "not in the workspace"),
        ({"write": ["/tmp"]}, "not in the workspace"),
        ({"write": [""]}, "not in the workspace"),
        ({"read": ["*.csv"]}, "is a pattern"),
        ({"write": ["app/.env"]}, "is protected"),
    ],
)
def test_a_task_with_a_bad_root_is_refused(keys, cause):
    with pytest.raises(Invalid, match=cause):
        check_task(TaskSpec(command="true", **keys))


def test_ignore_reads_like_gitignore():
    ignore = Ignore(b"# a comment\n/top\nlogs/\n*.tmp\n!keep.tmp\n" + b"*a" * 30 + b"*b\n")
    covered = [b"top", b"a/logs/keep.tmp", b"\xff.tmp", b"sub/.midwatch/x"]
    assert all(ignore.covers(path, folder=False) for path in covered)
    kept = [b"a/top", b"logs", b"keep.tmp", b"a" * 250, b".midwatchignore"]
    assert not any(ignore.covers(path, folder=False) for path in kept)


NOW = datetime(2027, 3, 10, 23, 30, tzinfo=ZoneInfo("America/New_York"))  # The 11th in UTC.
TEXT = b"The nightly report. " + b" ".join(b"word%d" % n for n in range(100))
OTHER = b" ".join(b"item%d" % n for n in range(100))
OLD = {"report.md": TEXT, "daily/2027-03-09.md": TEXT + b".", "part-1.csv": OTHER, "empty": b""}


def reasons(new, old=OLD, mtime_ns=0):
    contents = {hashlib.sha256(c).digest(): c for c in (*new.values(), *old.values())}

    def nodes(side):
        return {
            path.encode(): Node(Kind.FILE, 0o644, mtime_ns, len(c), hashlib.sha256(c).digest())
            for path, c in side.items()
        }

    flags = guardrails.review(
        nodes(new), nodes(old), NOW, lambda some: [contents[n.sha256] for n in some]
    )
    return [flag.reason for flag in flags]


@pytest.mark.parametrize(
    ("path", "content", "reason"),
    [
        ("report (1).md", b"x", "duplicate"),
        ("report_v2.md", b"x", "duplicate"),
        ("Report-final-v3.md", b"x", "duplicate"),
        ("Copy of report.md", b"x", "duplicate"),
        ("report.md.bak", b"x", "duplicate"),
        ("daily/2027-03-09_v2.md", b"x", "duplicate"),
        ("notes/summary.txt", TEXT, "duplicate"),
        ("summary.md", TEXT.replace(b"word50", b"changed"), "duplicate"),
        ("daily/2027-03-12.md", b"x", "future_date"),
        ("log_20280101T0300.txt", b"x", "future_date"),
        ("2027/04/01/index.html", b"x", "future_date"),
        ("post.md", b"---\ndate: 2028-01-01\n---\n", "future_date"),
    ],
)
def test_duplicates_and_future_dates_are_flagged(path, content, reason):
    assert reasons({path: content}) == [reason]


def test_a_time_in_the_future_is_flagged():
    assert reasons({"a": b"x"}, mtime_ns=int(NOW.timestamp() + 3600) * 10**9) == ["future_date"]


@pytest.mark.parametrize(
    "new",
    [
        {"daily/2027-03-10.md": TEXT + b".", "daily/2027-03-11.md": TEXT + b"!"},
        {"archive/report-2027-03.md": TEXT},
        {"part-2.csv": OTHER},
        {"also-empty": b"", "empty_v2": b""},
        {"api_v2.md": b"x", "order-120991231.txt": b"x", "plan.md": b"Due: 2028-01-01"},
        {"repo/.git": b"gitdir: x", "repo/LICENSE": TEXT, "repo/tests/2099-01-01.json": b"x"},
        {".git": b"gitdir: x", "tests/2099-01-01.json": b"x"},
        {"env/pyvenv.cfg": b"home", "env/bin/pip3": TEXT},
        {"libs/six-1.0.dist-info": b"x", "libs/six/LICENSE": TEXT},
        {"node_modules/a/README.md": TEXT},
        {"b.git/hooks/update.sample": TEXT},
        {"mirror/HEAD": b"ref", "mirror/objects": b"", "mirror/config": TEXT},
        {"go/pkg/mod/example.com/a@v1.0.0/LICENSE": TEXT},
    ],
)
def test_ordinary_work_is_not_flagged(new):
    assert reasons(new) == []


def test_a_workspace_that_is_a_repository_is_still_guarded():
    assert reasons({"report_v2.md": b"x"}, OLD | {".git": b"gitdir: x"}) == ["duplicate"]


def test_the_next_of_a_numbered_series_shadows_nothing():
    series = {"schema_v1.sql": b"1", "schema_v2.sql": b"2"}
    assert reasons({"schema_v3.sql": b"3"}, series) == []
    assert reasons({"schema_v2_final.sql": b"3"}, series) == ["duplicate"]
