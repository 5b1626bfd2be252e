import csv
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from midwatch.console import charts, formatting
from midwatch.console.code import Highlighter
from midwatch.model.files.entry import Entry, Kind
from midwatch.model.files.transfer import Item
from midwatch.model.runs.run import Reason, Status
from midwatch.model.units import KiB, MiB
from midwatch.service import logs
from midwatch.service.workspaces import edits
from tests.console.client import Page, add_run

HOSTILE = "\"'></pre></title><img src=x onerror=alert(1)><script>alert(1)<\\script>\u202e"


def test_hostile_text_stays_text_on_every_page_that_shows_it(ctx, tenant, owner, console, tmp_path):
    name = HOSTILE.replace("/", "") + "\n@@ -1 +1 @@.py"
    (tmp_path / "skill").mkdir()
    (tmp_path / "skill" / name).write_text(HOSTILE)
    task = {"command": HOSTILE, "skill": tmp_path / "skill", "params": {"A": HOSTILE}}
    [applied] = owner.client.tasks.apply({"nightly": task})
    owner.client.tasks.approve("nightly", applied["digest"])
    owner.client.tasks.apply({"nightly": {**task, "command": HOSTILE * 2, "write": [name]}})
    owner.client.files.write(name, b"before\n")
    owner.client.files.write(name, HOSTILE.encode())
    run = add_run(ctx, tenant, "nightly", message=HOSTILE, params={"A": HOSTILE}, egress_denied=1)
    log = logs.LogWriter(ctx, run.current)
    log.write(logs.STDOUT, b"\x1b[31m" + HOSTILE.encode(), 1)
    log.finish()

    user = console()
    pages = [user.page(at) for at in ("/", "/tasks/nightly/review", f"/runs/{run.id}", "/audit")]
    pages += [user.page(f"/files/default{at}", path=name) for at in ("", "/history", "/changes")]
    for page in [*pages, user.page("/files")]:
        assert "<script>alert(1)<\\script>" in page.text
        assert "\u202e" not in page.text
        for tag, attributes in page.elements:
            assert not [each for each in attributes if each.startswith("on") or each == "style"]
            assert tag not in ("script", "img") or attributes["src"].startswith("/static/")
    rows = [a["class"] for _, a in pages[-1].elements if "data-n" in a]
    assert rows == ["removed", "added", "gap"]


def test_a_file_is_only_ever_saved_or_shown_as_a_bitmap(owner, console):
    svg, png = b"<svg xmlns='http://www.w3.org/2000/svg' onload='alert(1)'/>", b"\x89PNG\r\n\x1a\n"
    user = console()
    for name, content in (("a.svg", svg), ("a.html", svg), ("posing.png", svg), ("real", png)):
        owner.client.files.write(name, content)
        saved = user.get("/files/default/download", params={"path": name})
        assert saved.content == content
        assert saved.headers["Content-Type"] == "application/octet-stream"
        assert saved.headers["Content-Disposition"].startswith("attachment")
        assert "sandbox" in saved.headers["Content-Security-Policy"]
        shown = user.get("/files/default/picture", params={"path": name})
        assert (shown.headers["Content-Type"] == "image/png") == (content == png)
        assert (shown.status_code == 200) == (content == png)


def test_approval_binds_to_the_digest_that_was_shown(owner, console):
    user = console()
    owner.client.tasks.apply({"nightly": {"command": "echo read"}})
    shown = user.page("/tasks/nightly/review").field("digest")
    assert "while you were reading" not in user.page("/tasks/nightly/review", seen=shown).text
    owner.client.tasks.apply({"nightly": {"command": "echo swapped"}})
    page = user.landing("/tasks/nightly/approve", digest=shown)
    assert "This task changed while you were reading." in page.words
    assert "since you began to read changed command echo read echo swapped" in page.words
    assert "Read all of it again" in user.page("/tasks/nightly/review", seen=f"sha256:{0:064}").text
    assert owner.client.tasks.get("nightly")["approved_digest"] is None


def test_a_100_mb_log_is_read_a_window_at_a_time(ctx, tenant, owner, console, monkeypatch):
    owner.client.tasks.apply({"nightly": {"command": "true"}})
    run = add_run(ctx, tenant, "nightly")
    log = logs.LogWriter(ctx, run.current)
    for number in range(100):
        log.write(logs.STDOUT, f"part {number:03}€€\n".encode() * (MiB // 15), number)
        log.flush()
    user, fetched, get = console(), [], ctx.bucket.get
    monkeypatch.setattr(ctx.bucket, "get", lambda name: fetched.append(name) or get(name))

    page = user.page(f"/runs/{run.id}")
    assert ("part 099" in page.text, "part 098" in page.text) == (True, False)
    assert page.size < 100 * KiB
    assert len(fetched) == 1
    assert "part 000" in user.page(f"/runs/{run.id}", offset=0).text

    def poll(offset):
        return user.get(f"/runs/{run.id}/news", params={"offset": offset}).json()

    size = poll(0)["size"]
    assert poll(0)["start"] == size - 64 * KiB
    log.write(logs.STDOUT, "a€".encode()[:-1], 100)
    log.flush()
    half = poll(size)
    log.write(logs.STDOUT, "€".encode()[-1:], 101)
    log.flush()
    assert [p["text"] for p in half["pieces"] + poll(half["end"])["pieces"]] == ["a", "€"]
    assert len(user.get(f"/runs/{run.id}/log").content) == size + 4


def test_a_folder_of_10000_files_is_shown_a_page_at_a_time(ctx, operator, tenant, console):
    entries = (Entry(b"many/%05d" % n, Kind.FILE, 0o644, 0, 1) for n in range(10_000))
    edits.push(ctx, operator, "acme", "default", ((Item(entry), [b"x"]) for entry in entries))
    user = console()
    first = user.page("/files/default", path="many")
    assert ("00199" in first.text, "00200" in first.text) == (True, False)
    [onward] = [link for link in first.links if "after=" in link]
    assert "00200" in user.page(onward).text
    skipped = user.page("/files/default", path="many", start="09990").text
    assert ("09989" in skipped, "09990" in skipped) == (False, True)
    assert user.page("/files/default/changes", version=1).size < 100 * KiB


def test_an_upload_may_pass_the_limit_of_other_forms(owner, console):
    user, content = console(), bytes(3 * MiB)
    user.submit("/files/default/upload?path=in", files={"file": ("größe.bin", content)})
    assert owner.client.files.read("in/größe.bin") == content
    assert user.submit("/audit/verify", files={"file": ("a", content)}).status_code == 413
    assert user.submit("/files/default/upload", files={"file": ("../a", b"")}).status_code == 422


def test_the_home_page_puts_what_needs_a_person_before_the_timeline(ctx, tenant, owner, console):
    owner.client.tasks.apply({name: {"command": "true"} for name in ("backup", "mail")})
    ended = {"finished_at": ctx.now()}
    for _ in range(3):
        add_run(ctx, tenant, "backup", status=Status.FAILED, reason=Reason.TIMEOUT, **ended)
    add_run(ctx, tenant, "mail", status=Status.SKIPPED, reason=Reason.MISSED, **ended)
    add_run(ctx, tenant, "mail", status=Status.SUCCEEDED, egress_denied=2, **ended)
    above = console().page("/").text.partition("The night")[0]
    for words in ("mail has a revision to approve", "timed out", "3 times", "missed", "2 requests"):
        assert words in above


def test_billing_lands_on_all_tenants_and_gets_the_csv(console):
    billing = console("billing")
    assert "Usage of all tenants" in billing.page("/").text
    [header] = csv.reader(billing.get("/usage.csv?everyone=true").text.splitlines()[:1])
    assert header[:3] == ["tenant", "tier", "month"]


def test_a_night_in_which_the_clocks_change_is_drawn_to_scale():
    zone = ZoneInfo("Europe/Berlin")
    axis = charts.Axis(
        datetime(2027, 10, 30, 22, tzinfo=zone), datetime(2027, 10, 31, 7, tzinfo=zone)
    )
    assert {tick.label: tick.at for tick in axis.ticks()}["04:00"] == 70
    assert axis.at(datetime(2027, 10, 31, 1, tzinfo=UTC)) == 50


@pytest.mark.parametrize("name", ["a.py", "a.sh", "a.md", "a.html", "a.json", "a.unknown"])
def test_highlighting_changes_no_character(name):
    lines = ["", "def f():  # <b>", "\t'''a", "", "<U+202E>&amp;'''  ", ""]
    assert [Page(f"{line}<br>").text for line in Highlighter().lines(name, lines)] == lines


def test_durations_are_formatted_in_readable_units():
    text = [formatting.duration(seconds) for seconds in (0, 0.042, "4.213", 10, 59.99, 185, 7265)]
    assert text == ["0 s", "42 ms", "4.2 s", "10 s", "1 min", "3 min 5 s", "2 h 1 min"]


def test_an_unknown_address_is_a_page_for_a_browser_and_json_for_a_program(console):
    user, browser = console(), {"Accept": "text/html,*/*;q=0.8"}
    page = user.get("/rnus", headers=browser)
    assert (page.status_code, "There is no page here" in Page(page.text).text) == (404, True)
    assert "default-src 'none'" in page.headers["content-security-policy"]
    with_key = browser | {"Authorization": f"Bearer {user.key['key']}"}
    for reply in (user.get("/rnus"), user.get("/v1/rnus", headers=with_key)):
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "not_found")
