"""A run's results and changes, and getting back what it overwrote."""

import os
from datetime import timedelta

from midwatch.model.runs.run import Outcome, Status
from midwatch.model.units import KiB
from midwatch.service.runs import gates, settlement
from midwatch.service.tenants import accounts
from midwatch.service.workspaces import prune
from tests.console.client import Page
from tests.workspaces.driver import WorkspaceDriver

PNG = b"\x89PNG\r\n\x1a\n"
REPORT = "# Ventes\n\n1\u202f234 €\n\n![chart](chart.png)\n".encode()


def test_a_result_is_rendered_on_its_run_and_on_overnight_with_its_source_a_click_away(
    job, console
):
    files = {"out/a.csv": b"x,y\n1,2\n", "out/chart.png": PNG, "out/report.md": REPORT}
    run = job(
        files, stdout="5\u202f000 rows".encode(), deliver={"files": ["out"], "to": ["no"]}
    ).settle()
    user = console()
    page = user.page(f"/runs/{run.id}")
    assert page.text.index("1\u202f234 €") < page.text.index("5\u202f000 rows")
    assert "Deliveries no failed there is no such channel" in page.words
    [source] = [link for link in page.links if "report.md" in link and "source" in link]
    assert "# Ventes" in user.page(source).text
    assert "1<U+202F>234" in user.page(source).text
    assert user.get(page.values("img", "src")[-1]).content == PNG

    job(stdout=b"nothing new").settle()
    home = user.page("/")
    assert home.words.index("not fully delivered to no") < home.words.index("out/a.csv")
    assert f"/runs/{run.id}" in home.links
    assert "/?tenant=acme" in console("operator").page("/files/default", run=run.id).links


def test_a_commit_is_decided_only_beside_its_diff_and_can_then_be_undone(ctx, ws, job, console):
    ws.push({"a": b"old\n", "b": b"old\n"})
    started = job({"a": b"new\n", "b": b"new\n"}, gates={"commit": "ask"})
    settlement.settle(ctx, started.attempt, Outcome(Status.SUCCEEDED))
    user, address = console(label="Ada"), f"/runs/{started.run.id}"
    for listing in (user.page("/"), user.page("/gates")):
        assert (address in listing.links, "Allow" in listing.text) == (True, False)
    page = user.page(address)
    assert "old new Deny Allow" in page.words
    assert "Restore as it was" not in page.text
    deny, allow = (each for each in page.values("form", "action") if "/gates/" in each)
    assert "Allowed by Ada (owner) to commit its changes" in user.landing(allow).words
    assert "already closed" in user.landing(deny).text

    started.settle()
    ws.push({"b": b"mine\n"})
    page = user.landing(f"{address}/undo")
    assert "b was changed again after the run" in page.words
    assert "Undone by Ada (owner)" in page.words
    assert ws.files() == {"a": b"old\n", "b": b"mine\n"}
    assert user.key["id"] not in page.text


def test_a_gate_that_timed_out_says_so_and_links_to_the_files(ctx, job, console):
    started = job({"a": b"new"}, gates={"commit": "ask"})
    settlement.settle(ctx, started.attempt, Outcome(Status.SUCCEEDED))
    ctx.now.time += timedelta(hours=13)
    gates.remind_and_expire(ctx)
    user, address = console(), f"/runs/{started.settle().id}"
    page = user.page(address)
    for words in ("gate timed out", "Nobody answered by", "Nobody answered in time"):
        assert words in page.words
    assert not [
        word for word in ("midwatch files", "denied at", "gate_timeout") if word in page.text
    ]
    assert f"{address}/files" in page.links
    assert "/files/default?path=a&run=" in " ".join(user.page(f"{address}/files").links)


def test_what_a_run_overwrote_or_deleted_comes_back_and_no_link_is_dead(ws, job, console):
    ws.push({"first": b"0"})
    ws.push({"kept": b"good", "dir/gone": b"good"})
    started = ws.start()
    started.guest.write("kept", b"bad")
    started.guest.remove("dir")
    user, address = console(), f"/runs/{started.end().id}"

    def crawl():
        seen, waiting = set(), [address, "/files/default/history?path=dir/gone"]
        while waiting:
            seen.add(link := waiting.pop())
            found = (each for each in user.page(link).links if each.startswith("/files/default"))
            waiting = [*{*waiting, *found} - seen]
        return len(seen)

    assert crawl() > 20
    assert "This was deleted in version 3" in user.page("/files/default", path="dir").words
    for restore in user.page(address).values("button", "formaction"):
        user.landing(restore)
    assert ws.files() == {"first": b"0", "kept": b"good", "dir/gone": b"good"}
    prune.prune(*ws.at, timedelta())
    assert "was pruned" in user.page("/files/default/changes", version=5).text


def test_restoring_a_folder_removes_only_the_newer_files_that_it_listed(ws, console):
    ws.push({"d/old": b"1"})
    ws.push({"d/newer": b"2"})
    user, restore = console(), "/files/default/restore?path=d&version=1"
    dialog = user.page("/files/default", path="d", version=1)
    assert "1 newer file will be removed: d/newer" in dialog.words
    ws.push({"d/newest": b"3"})
    dialog = user.landing(restore, lost=dialog.field("lost"))
    assert "Nothing was restored" in dialog.text
    assert len(ws.files()) == 3
    user.landing(restore, lost=dialog.field("lost"))
    assert ws.files() == {"d/old": b"1"}
    ws.push({"d/old": None})
    ws.push({"d/old/inside": b"4"})
    assert "d/old/inside" in user.landing("/files/default/restore?path=d/old&version=1").text


def test_an_upload_is_one_version_or_none_with_its_names_as_typed(ws, console):
    user, upload = console(), "/files/default/upload"
    refused = user.submit(upload, [("file", ("a", b"1")), ("file", (".midwatch", b"2"))])
    assert (refused.status_code, ws.files()) == (422, {})
    files = [("file", ('say "hi"', b"1")), ("file", ("caf\u00e9", b"2"))]
    assert "Uploaded 2 files, as version 1" in user.landing(upload, files, folder="new/in").text
    assert ws.files() == {'new/in/say "hi"': b"1", "new/in/caf\u00e9": b"2"}
    reply = user.submit(f"{upload}?path=new/in", {"file": ("cafe\u0301", b"3")})
    assert "another Unicode form" in user.page(reply.headers["Location"]).text
    assert "another Unicode form" not in console().page(reply.headers["Location"]).text
    assert "not inside" in Page(user.submit(upload, files, folder="../x").text).text


def test_an_upload_whose_second_file_passes_the_storage_limit_stores_neither(
    ctx, operator, console, tmp_path
):
    (tiers := tmp_path / "tiers.toml").write_text('[power]\n[tiny]\nstorage = "1MiB"\n')
    ctx.settings = ctx.settings.model_copy(update={"tiers_file": tiers})
    ws = WorkspaceDriver(ctx, accounts.create(ctx, operator, "small", "tiny"))
    files = [("file", (name, os.urandom(700 * KiB))) for name in "ab"]
    user = console(tenant_name="small")
    assert "limit of 1MiB" in Page(user.submit("/files/default/upload", files).text).text
    assert ws.files() == {}
    assert "Uploaded 1 file, as version 1" in user.landing("/files/default/upload", files[:1]).text
