"""What `--learn` suggests, and what a sandbox's shell may send to a real terminal."""

import pytest

from midwatch.model.files.entry import Kind
from midwatch.model.files.tree import Change, Node
from midwatch.model.network.hostnames import Destination
from midwatch.model.network.policy import Policy
from midwatch.model.network.rules import Call
from midwatch.model.network.urlpaths import read_path
from midwatch.model.runs.learning import left_out, narrowest_allow, narrowest_write
from midwatch.model.task import TaskSpec
from midwatch.model.text.terminal_filter import TerminalFilter

A = "https://a.test"
FILE, FOLDER = Node(Kind.FILE), Node(Kind.FOLDER)


@pytest.mark.parametrize(
    ("requests", "rules"),
    [
        ([f"GET {A}/", f"GET {A}/"], [f"GET {A}/"]),
        ([f"POST {A}/x", f"GET {A}/x", f"GET {A}/x/y"], [f"GET,POST {A}/x", f"GET {A}/x/y"]),
        (
            [f"GET {A}/v1/me", *(f"GET {A}/v1/items/{n}" for n in range(6))],
            [f"GET {A}/v1/items/**", f"GET {A}/v1/me"],
        ),
        ([f"GET {A}/a/b c", f"PUT {A}/[withheld]"], [f"GET {A}/a/**", f"PUT {A}/**"]),
        ([f"GET {A}/a/*", f"GET {A}/b/cut..."], [f"GET {A}/a/**", f"GET {A}/b/**"]),
        ([f"GET {A}/a", f"GET {A}", "other requests"], [f"GET {A}/**"]),
        (["tcp://db.test:5432", f"BREW {A}/pot"], [f"{A}/pot", "tcp://db.test:5432"]),
    ],
)
def test_the_narrowest_allow(requests, rules):
    assert narrowest_allow(requests) == rules


@pytest.mark.parametrize(
    ("changes", "roots"),
    [
        ({}, []),
        ({"a": (FOLDER, FOLDER), "a/b": (None, FOLDER), "a/b/c": (None, FILE)}, ["a/b/"]),
        ({"top.txt": (None, FILE), "a/x": (FILE, FILE), "a/b/y": (FILE, None)}, ["a/", "top.txt"]),
        ({"scratch": (FOLDER, FOLDER), "empty": (None, FOLDER)}, ["empty/", "scratch/"]),
        ({"top.txt": (FILE, None), "a/x": (None, FILE)}, ["."]),
    ],
)
def test_the_narrowest_write(changes, roots):
    assert narrowest_write(Change(p.encode(), *nodes) for p, nodes in changes.items()) == roots


def test_an_answer_covers_one_method_on_one_host_and_never_beats_deny():
    def call(method, host="a.test", path=b"/x"):
        return Call(Destination("https", host, 443), frozenset({method}), read_path(path))

    spec = TaskSpec(command="x", deny=("a.test/admin/**",))
    policy = Policy.of(spec).learning().having_learned(call("GET"))
    assert policy.decide(call("GET", path=b"/other")).action == "allow"
    refused = (call("DELETE"), call("GET", "b.test"), call("GET", path=b"/admin/users"))
    assert [policy.decide(each).action for each in refused] == ["deny"] * 3


@pytest.mark.parametrize("piece", [1, 3, 1000])
def test_a_shell_may_draw_on_the_screen_and_do_nothing_else_to_the_terminal(piece):
    drawing = "\x1b[1;31mré\x1b[m\x1b[2J\x1b[?1049h\x1b(B\r\n"
    others = [
        "\x1b]52;c;aGk=\x07",
        "\x1b]0;title\x1b\\",
        "\x1b[21t",
        "\x1b[5i",
        "\x1bP$q\x1b\\",
        "\x9d",
    ]
    data = "".join(drawing + other for other in others).encode() + b"\x1b\x1b[21t]52;c;x"
    harmless = TerminalFilter()
    shown = "".join(harmless.feed(data[at : at + piece]) for at in range(0, len(data), piece))
    assert shown == drawing * len(others) + "]52;c;x"


def test_no_learned_rule_opens_an_unmetered_route():
    openai, replicate = "https://api.openai.com/v1", "https://api.replicate.com/v1/predictions"
    routes = ["chat/completions", "completions", "embeddings", "files", "moderations", "responses"]
    metered = [f"POST {openai}/{route}" for route in routes]
    polls = [f"GET {replicate}/p{n}" for n in range(6)]
    paid = [f"GET {openai}/realtime", f"POST {openai}/batches", "tcp://api.openai.com:443"]
    past_the_audit_limit = "POST https://api.openai.com"
    requests = [*metered, *polls, *paid, past_the_audit_limit]

    assert narrowest_allow(metered) == metered
    assert narrowest_allow(requests) == [*metered, f"GET {replicate}/*"]
    assert set(left_out(requests)) == {*paid, f"{past_the_audit_limit}/**"}
