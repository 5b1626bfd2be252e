"""What the gateway refuses, what it tells the job, and what it records."""

import base64
import gzip
import json
import ssl
import zlib
from contextlib import closing

import brotli
import pytest
import sqlalchemy as sa
import zstandard

from midwatch.model.errors import NotFound, Unavailable
from midwatch.model.network.egress_log import MAX_ENTRIES, MAX_KINDS
from midwatch.model.units import MiB
from midwatch.records.schema import metadata
from midwatch.service.reports import details
from midwatch.service.tenants import accounts
from tests.gateway.guest import read_all
from tests.support import eventually

PASSWORD = "tr0ub4dor&3/horse+staple"
ENV = f"PORT=8080\nAPP_NAME=nightly-digest\nAPI_URL=https://api.example.test/v1\nDB_PASSWORD={PASSWORD}\n"
KEY = "ghp_" + "Zq3xT9vLm2Kd8RwYb5Nc7HfJ1sPa4UeG6oXi"


def every_row(ctx):
    with ctx.db.read() as tx:
        return repr([tx.execute(sa.select(table)).all() for table in metadata.sorted_tables])


def test_a_denial_says_why_and_which_line_would_permit_it(ctx, operator, job, api, other):
    api.serve(), other.serve()
    guest = job(allow=[f"GET {api.url}/v1/**"], deny=[f"{api.name}/v1/admin"])
    assert guest.get(f"{api.url}/v1/a?page=2").status == 200
    for _ in range(2):
        reply = guest.get(other.url)
    assert (reply.status, reply.refusal) == (403, "not_allowed")
    assert reply.text.endswith("add this line to the task's `allow`: other.test\n")
    reply = guest.post(f"{api.url}/v1/a", b"{}", {"Content-Type": "application/json"})
    assert json.loads(reply.body)["error"]["message"].endswith(f"POST {api.url}/v1/a")
    assert "`deny` rule" in guest.get(f"{api.url}/v1/admin").text
    assert (len(api.requests), other.requests) == (1, [])

    eventually(lambda: guest.run.egress_denied == 4)  # While the job still runs.
    assert guest.finish().egress_allowed == 1
    assert [tuple(d.values()) for d in details.denials(ctx, operator, "acme", guest.run_id)] == [
        ("GET https://other.test/", "not_allowed", 2, "other.test"),
        (f"POST {api.url}/v1/a", "not_allowed", 1, f"POST {api.url}/v1/a"),
        (f"GET {api.url}/v1/admin", "denied", 1, None),
    ]
    assert guest.audit_log()[0] == {
        "request": f"GET {api.url}/v1/a",
        "decision": "allowed",
        "status": 200,
        "rule": f"GET {api.url}/v1/**",
    }
    accounts.create(ctx, operator, "zed", "free")
    with pytest.raises(NotFound):
        details.denials(ctx, operator, "zed", guest.run_id)


def test_a_request_cannot_pass_under_one_name_and_arrive_under_another(job, api, other):
    api.serve(), other.serve()
    guest = job(allow=[f"GET {api.url}/allowed/**", other.name])
    url = f"{api.url}/allowed/a"
    assert guest.get(url, {"Host": other.name}).refusal == "host_mismatch"
    assert guest.get(url, {"Host": f"{api.name}:8443"}).refusal == "host_mismatch"
    assert guest.get(url, over=guest.connect(url, name=other.name)).refusal == "host_mismatch"
    assert guest.get(f"{api.url}/allowed/../admin").refusal == "ambiguous_path"
    assert guest.get(url, {"X-HTTP-Method-Override": "delete"}).refusal == "not_allowed"
    assert api.requests == other.requests == []


def test_a_client_that_distrusts_the_gateways_ca_is_recorded_as_a_denial(job, api):
    guest = job(allow=[api.name])
    guest.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with pytest.raises(ssl.SSLCertVerificationError):
        guest.get(api.url)
    [denial] = eventually(lambda: guest.denials)
    assert (denial["request"], denial["reason"]) == (api.url, "client_tls")


def test_dns_over_https_is_refused_on_an_allowed_host_and_under_a_wildcard(job, api):
    api.serve()
    for allow in (api.name, "*"):
        guest = job(allow=[allow])
        message = {"Content-Type": "application/dns-message"}
        assert guest.post(f"{api.url}/q", b"\0" * 12, message).refusal == "dns_over_https"
        assert guest.get(f"{api.url}/dns-query?name=a.test").refusal == "dns_over_https"
        assert guest.get(f"{api.url}/docs").status == 200
    assert {request.target for request in api.requests} == {"/docs"}


def test_a_body_rule_sees_through_escapes_and_compression(job, api):
    api.serve(lambda request: str(len(request.body)))
    url = f"{api.url}/graphql"
    guest = job(allow=[api.name], deny=[{"request": f"POST {url}", "body": r"\bmutation\b"}])
    padding = b" " * 2 * MiB
    assert guest.post(url, b"query" + padding).text == str(5 + len(padding))
    assert guest.post(f"{api.url}/notes", b"mutation").status == 200
    for body, headers in [
        (b'{"query": "mutation {}"}', {}),
        (b'{"query": "\\u006dutation {}"}', {}),
        (b"query=%6Dutation+x", {}),
        (iter([padding, b"muta", b"tion"]), {}),
        (gzip.compress(b"mutation " * 9), {"Content-Encoding": "gzip"}),
    ]:
        assert guest.post(url, body, headers).refusal == "denied"
    assert guest.post(url, padding * 5).refusal == "too_large"
    assert len(api.requests) == 2


def test_a_secret_from_the_workspace_reaches_no_server_and_no_record(ctx, job, api, other, push):
    push({".env": ENV.encode()})
    api.serve(), other.serve()
    guest = job(allow=[api.name, other.name], leak_check={"skip": [other.name]})
    prompt = json.dumps({"messages": [{"content": f"Summarise:\n{ENV}"}]}).encode()
    reply = guest.post(api.url, prompt)
    assert (reply.status, reply.refusal) == (403, "leak")
    assert "the value of DB_PASSWORD in .env" in reply.text
    assert "`midwatch secret import`" in reply.text
    assert PASSWORD not in reply.text
    packers = {"gzip": gzip, "deflate": zlib, "br": brotli, "zstd": zstandard}
    replies = [
        *(
            guest.post(api.url, p.compress(prompt), {"Content-Encoding": n})
            for n, p in packers.items()
        ),
        guest.post(api.url, gzip.compress(prompt)),
        guest.post(api.url, base64.encodebytes(prompt)),
        guest.get(f"{api.url}/{PASSWORD}"),
        guest.get(f"{api.url}/?token={KEY}"),
        guest.get(api.url, {"Authorization": b"Basic " + base64.b64encode(f"me:{KEY}".encode())}),
    ]
    assert [reply.refusal for reply in replies] == ["leak"] * len(replies)
    assert api.requests == []

    assert guest.post(api.url, ENV.rpartition("DB_PASSWORD")[0]).status == 200
    assert guest.post(api.url, gzip.compress(b"fine"), {"Content-Encoding": "gzip"}).status == 200
    assert gzip.decompress(api.requests[-1].body) == b"fine"
    assert guest.post(f"{other.url}/{KEY}?sig=unknown-to-us", prompt).status == 200
    assert guest.get(f"https://denied.test/{KEY}").status == 403
    assert guest.get(f"https://denied.test/{guest.token}").status == 403
    guest.finish()
    rows = every_row(ctx)
    assert "denied.test/[withheld]" in rows
    assert not [
        text for text in ("tr0ub4dor", KEY, guest.token[-20:], "unknown-to-us") if text in rows
    ]


def test_a_secret_deep_in_a_long_upload_is_held_back(job, api):
    received = []
    api.serve_tcp(lambda peer: received.append(read_all(peer)))
    pieces = [b"line\n" * MiB, KEY[:-1].encode(), KEY[-1:].encode(), b"\nline" * MiB]
    assert job(allow=[api.name]).post(api.url, iter(pieces)).refusal == "leak"
    [arrived] = eventually(lambda: received)
    assert len(arrived) > 4 * MiB
    assert b"ghp_" not in arrived
    assert not arrived.endswith(b"\r\n0\r\n\r\n")


def test_a_chatty_job_leaves_a_bounded_record_and_exact_counts(job, api):
    api.serve(port=80)
    guest, url = job(allow=[f"http://{api.name}/ok/*"]), f"http://{api.name}"
    client = guest.connect(url)
    for number in range(1200):
        guest.get(f"{url}/ok/{number}", over=client)
        guest.get(f"{url}/no/{number}/{'a' * 2000}", over=client)
    run = guest.finish()
    assert (run.egress_allowed, run.egress_denied) == (1200, 1200)
    assert len(guest.audit_log()) == MAX_ENTRIES["allowed"] + MAX_ENTRIES["denied"]
    assert max(len(json.dumps(entry)) for entry in guest.audit_log()) < 500
    assert guest.audit_log("request.summary") == [
        {"counts": {f"denied: GET {url}": 700, f"allowed: GET {url}": 200}}
    ]
    assert len(guest.denials) == MAX_KINDS + 1
    assert sum(denial["count"] for denial in guest.denials) == 1200


def test_decisions_are_kept_until_the_database_accepts_them(ctx, job, api, monkeypatch):
    guest, failures = job(), []

    def fail(scope):
        failures.append(scope)
        raise Unavailable("The disk is full.")

    with monkeypatch.context() as outage:
        outage.setattr(ctx.db, "write", fail)
        guest.get(api.url)
        eventually(lambda: failures)
        guest.get(api.url)
    assert guest.finish().egress_denied == len(guest.audit_log()) == 2


def test_an_upload_that_is_unusual_for_its_task_sends_a_notification(job, api, notifications_of):
    api.serve_tcp(lambda peer: peer.sendall(b"%d" % len(read_all(peer))), 5432)
    counts = []
    for size in (MiB, 40 * MiB, 41 * MiB):
        guest = job(allow=[f"tcp://{api.name}:5432"])
        sock = guest.dial(api.name, 5432)
        sock.sendall(bytes(size))
        sock.shutdown(1)
        assert read_all(sock) == b"%d" % size
        guest.finish()
        counts.append(len(notifications_of("upload")))
    assert counts == [0, 1, 1]
    assert notifications_of("upload")[0].title == "nightly is uploading an unusual amount"


def test_the_leak_check_knows_the_files_that_the_job_has_whatever_the_head_holds(job, api, push):
    api.serve()
    push({".env": ENV.encode()})
    guest, live = job(allow=[api.name]), job(allow=[api.name], sync="live")
    with closing(live.connect(api.url)) as kept_alive:

        def send(text):
            kept_alive.request("POST", "/", text)
            with kept_alive.getresponse() as reply:
                reply.read()
                return reply.status

        assert send("c0rrect-battery-horse") == 200
        push({".env": b"DB_PASSWORD=c0rrect-battery-horse\n"})
        eventually(lambda: send("c0rrect-battery-horse") == 403)
        assert send(ENV) == 403
    assert guest.post(api.url, ENV).refusal == "leak"
