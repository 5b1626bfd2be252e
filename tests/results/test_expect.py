"""`expect` and `skip_on_exit`."""

import pytest

from midwatch.model.errors import Invalid
from midwatch.model.files.globs import Globs
from midwatch.model.runs.expectations import unmet_output
from midwatch.model.taskfile.parse import parse_task_file


@pytest.mark.parametrize(
    ("glob", "matching", "others"),
    [
        ("out/*.png", [b"out/a.png", b"out/\xff\n.png"], [b"out/b/a.png", b"x/out/a.png"]),
        ("/workspace/out/", [b"out/a", b"out/b/c"], [b"outer/a"]),
        ("**/r?.md", [b"r1.md", "a/b/ré.md".encode()], [b"r.md", b"a/xr1.md"]),
        ("a (1) [x].md", [b"a (1) [x].md"], [b"a 1 x.md"]),
        (".", [b"a", b"a/b"], []),
    ],
)
def test_globs(glob, matching, others):
    assert list(filter(Globs("key", [glob]).match, matching + others)) == matching


@pytest.mark.parametrize(
    ("files", "seen"),
    [
        ({}, "it changed no file"),
        ({"out/report.md": b"old"}, "it changed no file"),
        ({"out/report.md": b""}, "it left out/report.md empty"),
        ({"report.md": b"new"}, "it changed only report.md"),
    ],
)
def test_a_run_that_did_not_change_its_file_fails_and_commits_nothing(ws, job, files, seen):
    ws.push({"out/report.md": b"old"})
    ended = job(files, expect={"changed": ["out/*.md"]}).settle()
    assert (ended.status, ended.reason, ended.version) == ("failed", "expectation", None)
    assert ended.message == f"It was expected to change out/*.md, but {seen}."
    assert ws.files() == {"out/report.md": b"old"}


def test_output_is_matched_by_line_across_pieces_of_any_size():
    filler = [b"x" * 99 + b"\n"] * 30_000
    assert not [*unmet_output("^rows: 1$", [*filler, b"rows", b": 1\r", b"\n", *filler])]
    assert [*unmet_output("^rows: 1$", [b"".join(filler) + b"rows: 1", b"0\n"])]
    assert not [*unmet_output("end$", [b"x" * 2**20] * 4 + [b"end"])]
    assert [*unmet_output("a", [])] == ["It was expected to print 'a', but it printed nothing."]


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ("expect: {output: '(?=a)'}", "output pattern .* RE2"),
        ("expect: {changed: ../x}", "not in the workspace"),
        ("expect: {requests: 'tcp://db.test:5432'}", "raw TCP"),
        ("skip_on_exit: 0", "greater than or equal to 1"),
        ("deliver: {to: phone}", "nothing to send"),
        ("deliver: {files: [.env]}", "protected"),
        ("gates: {commit: ask}, sync: live", "keep one of them"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, error):
    with pytest.raises(Invalid, match=error):
        parse_task_file(f"tasks:\n  a: {{command: 'true', {keys}}}", "midwatch.yaml")


def test_real_jobs_are_judged_by_what_the_host_saw(midwatch, upstreams):
    statuses = [500, 204, 500]
    hook = upstreams.host().serve(lambda request: (statuses.pop(0), {}, ""))
    rule, url = f"POST https://{hook.name}/done/**", f"https://{hook.name}/done/1"
    task = midwatch.task(
        command='eval "$DO"',
        params={"DO": ""},
        allow=[hook.name],
        skip_on_exit=99,
        expect={"requests": [rule], "output": "rows: [1-9]", "changed": "out"},
    )

    def run(command, code):
        return midwatch("run", task, "--param", f"DO={command}", json=True, code=code)

    lazy = run(f"curl -d x {url}; echo rows: 0; echo 1 > out", 125)
    assert (lazy["reason"], lazy["version"]) == ("expectation", None)
    assert lazy["message"] == (
        f"It was expected to send {rule}, but that was answered with 500. "
        "It was expected to print 'rows: [1-9]', but its log has no such text."
    )
    good = run(f"curl -d x {url}; curl -d x {url}; echo rows: 7; echo 1 > out", 0)
    assert (good["status"], good["version"]) == ("succeeded", 1)
    idle = run("echo 2 > out; exit 99", 0)
    assert (idle["status"], idle["reason"], idle["version"]) == ("skipped", "nothing_to_do", None)
