import pytest

from midwatch.model.reports.audit_text import describe_entry

TOTALS = {"programs": 2, "connections": 0, "writes": 0, "removals": 0}


@pytest.mark.parametrize(
    ("kind", "detail", "phrase"),
    [
        ("files.pruned", {"versions": 1, "logs": 1, "keep": "1d"}, "1 version and 1 log older"),
        ("files.pruned", {"versions": 2, "logs": 0, "keep": "1d"}, "2 versions older"),
        ("retention.runs", {"runs": 1, "keep": "1d"}, "1 run older"),
        ("audit.broken", {"anchored": 1}, "of 1 entry was"),
        ("audit.broken", {"anchored": 1200}, "of 1,200 entries was"),
        ("syscall.calls", {"calls": ["read"]}, "1 system call,"),
        ("syscall.totals", TOTALS | {"unlisted": 1, "dropped": 0}, "; 1 is not listed."),
        ("syscall.totals", TOTALS | {"unlisted": 0, "dropped": 1}, "dropped 1 event."),
    ],
)
def test_a_count_agrees_with_its_noun(kind, detail, phrase):
    assert phrase in describe_entry({"kind": kind, "actor": "system", "detail": detail})


def test_an_entry_with_text_for_a_count_is_shown_as_json():
    entry = {"kind": "audit.broken", "actor": "system", "detail": {"anchored": "many"}}
    assert describe_entry(entry) == 'audit.broken {"anchored": "many"}'
