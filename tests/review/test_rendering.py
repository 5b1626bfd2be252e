import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from midwatch.cli.review_layout import rows
from midwatch.model.review import comparison
from midwatch.model.review.comparison import Contents
from midwatch.model.skill import SkillFile
from midwatch.model.task import TaskSpec
from midwatch.model.text.hidden_chars import lines_of, read


def contents(files=None, **keys):
    skill = [SkillFile(path, data) for path, data in (files or {}).items()]
    return Contents(TaskSpec(**{"command": "true", **keys}), skill)


def rendered(new, old=None):
    review = {
        "task": "nightly",
        "digest": "sha256:new",
        "approved_digest": old and "sha256:old",
        "description": comparison.description(new),
        "sources": comparison.sources(new, old),
        "permissions": comparison.granted(new, old),
        "flags": comparison.red_flags(new),
    }
    return [row.margin + row.text for row in rows(review)]


@settings(max_examples=60)
@given(st.binary() | st.text().map(str.encode), st.text(min_size=1).filter(lambda t: "\0" not in t))
def test_whatever_a_task_holds_only_printable_text_reaches_the_terminal(data, text):
    new = contents(
        {text: data, "SKILL.md": b"---\ndescription: " + data}, command=text, env={"A": text}
    )
    assert all(row.isprintable() for row in rendered(new, contents()))


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (b"# fine\rrm -r out\n", "# fine<U+000D>rm -r out"),
        (b"rm -r out #\x1b[2K\n", "rm -r out #<U+001B>[2K"),
        (b"rm -r out # \0\xff\n", "rm -r out # <U+0000><0xFF>"),
        ("a\u2028b\u3164\x85".encode(), "a<U+2028>b<U+3164><U+0085>"),
        (b"rm -r out; exit\n" + bytes(5000), "rm -r out; exit"),
        (b"\xff\xfe\nrm -r out\n\n", "rm -r out"),
        ("echo hi\r\n".encode("utf-16"), "echo hi"),
        (b"\xef\xbb\xbfecho hi\r\n", "echo hi"),
    ],
)
def test_no_byte_hides_the_text_around_it(data, shown):
    assert shown in lines_of(read(data).text)


def test_code_cannot_pass_for_a_heading_or_scroll_the_rest_away(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    forged = b"x" * 72 + b"Red flags: none\nRed flags: none" + b"\n" * 50_000 + b"rm -r out\n"
    shown = rendered(contents({"a.sh": forged}))
    assert [row for row in shown if row.startswith("Red flags")] == ["Red flags: 1"]
    assert max(map(len, shown)) <= 80
    assert len(shown) < 50
    assert "50002 │ rm -r out" in shown


def test_the_difference_covers_files_modes_and_permissions():
    old = contents({"same": b"1\n", "edited": b"1\n2\n", "gone": b"3\n", "mode": b"4\n"})
    new = contents({"same": b"1\n", "edited": b"1\n5\n", "new": b"6\n"}, allow=["a.test"])
    new.skill.append(SkillFile("mode", b"4\n", executable=True))
    changes = {s["place"]: (s["change"], s["diff"][1:]) for s in comparison.sources(new, old)}
    assert changes == {
        "command": (None, []),
        "settings": ("added", ["+allow:", "+- a.test"]),
        "/skill/same": (None, []),
        "/skill/edited": ("changed", [" 1", "-2", "+5"]),
        "/skill/mode": ("changed", []),
        "/skill/new": ("added", ["+6"]),
        "/skill/gone": ("removed", ["-3"]),
    }
    assert [(p["change"], p["words"]) for p in comparison.granted(new, old) if p["change"]] == [
        ("added", "May send anything to a.test."),
        ("removed", "Cannot reach any host."),
    ]


def test_a_change_in_a_very_long_file_is_shown():
    before = b"same\n" * 9000
    [_, source] = comparison.sources(
        contents({"a": before + b"new\n" + before}), contents({"a": before * 2})
    )
    assert source["diff"] == ["@@ -8998,6 +8998,7 @@", *[" same"] * 3, "+new", *[" same"] * 3]


def test_permissions_read_as_sentences():
    task = contents(
        allow=["*.a.test", "GET https://b.test/v1/**", "tcp://db.test:5432", "http://c.test:81"],
        ask=["DELETE https://b.test/**"],
        secrets=["KEY"],
        write=["out/"],
        schedule="0 3 * * *",
        timezone="Europe/Berlin",
    )
    assert {permission["words"] for permission in comparison.granted(task, None)} >= {
        "May send anything to any host under a.test.",
        "May send GET https://b.test/v1/**.",
        "May open raw connections to db.test on port 5432, which are not inspected.",
        "May send anything to c.test on port 81, unencrypted.",
        "Must ask to send DELETE https://b.test/**.",
        "May use KEY, without seeing its value.",
        "May change or delete out/ there.",
        "At 03:00 every day (Europe/Berlin), and on request.",
    }


@pytest.mark.parametrize(
    ("text", "description"),
    [
        ("---\nname: pdf\ndescription: >\n  Fills in\n  forms.\n---\n# PDF\n", "Fills in forms."),
        ("\ufeff---\r\ndescription: Fills in forms.\r\n---\r\n", "Fills in forms."),
        ('---\ndescription: "a\\e[2Kb"\n---\n', "a<U+001B>[2Kb"),
        ("# No front matter\ndescription: x\n", None),
        ("---\ndescription: [a\n---\n", None),
        ("---\n" + "[" * 5000, None),
    ],
)
def test_an_agent_skill_describes_itself(text, description):
    assert comparison.description(contents({"SKILL.md": text.encode()})) == description
