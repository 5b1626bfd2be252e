"""Gates, restrictions, narrowing and alarms, as the gateway enforces them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest

from midwatch.gateway.session import Limits
from midwatch.model.runs.run import Outcome, Reason, Status
from midwatch.service.attempts.gateway_host import HostGateway
from midwatch.service.notifications import channels
from midwatch.service.runs import control, gates
from midwatch.service.secrets import secret_store
from tests.gateway.guest import TIMEOUT, bearer, next_attempt, read_all
from tests.support import eventually

KEY = "ghp_" + "Zq3xT9vLm2Kd8RwYb5Nc7HfJ1sPa4UeG6oXi"


@pytest.fixture
def in_background():
    with ThreadPoolExecutor() as threads:
        yield threads.submit


@pytest.fixture
def reviewer(ctx, operator, tenant):
    class Reviewer:
        def waiting(self):
            return gates.waiting(ctx, operator, tenant.name, None, 10)["items"]

        def decide(self, *, allow):
            [gate] = eventually(self.waiting)
            return gates.decide(ctx, operator, tenant.name, gate["id"], allow=allow)

        def restrict(self, guest, **more):
            control.restrict(ctx, operator, tenant.name, guest.run_id, more)

    return Reviewer()


def endless(peer):
    peer.recv(65536)
    peer.sendall(b"HTTP/1.1 200 OK\r\n\r\nfirst\n")
    read_all(peer)


def opened(guest, host, header=""):
    """A connection on which a reply has begun, and never ends."""
    sock = guest.dial(host.name)
    sock.sendall(f"GET / HTTP/1.1\r\nHost: {host.name}\r\n{header}\r\n".encode())
    assert sock.recv(65536).startswith(b"HTTP/1.1 200")
    return sock


@pytest.mark.parametrize("limits", [Limits(head_seconds=2, idle_seconds=2, resume_seconds=0)])
def test_a_held_request_waits_beyond_every_limit_and_each_needs_its_own_answer(
    job, api, reviewer, in_background
):
    api.serve()
    guest = job(allow=[api.name], ask=[f"DELETE {api.url}/**"])
    assert guest.get(api.url).status == 200
    url = f"{api.url}/items?id=7&signature=abc"
    reply = in_background(guest.request, "DELETE", url)
    eventually(reviewer.waiting)
    assert guest.run.status is Status.WAITING
    assert read_all(job().dial(api.name, 80)) == b""  # So the limits have passed.
    assert len(api.requests) == 1
    gate = reviewer.decide(allow=True)
    assert (gate["kind"], gate["detail"]) == (
        "request",
        f"DELETE {api.url}/items?id=7&signature=...",
    )
    assert reply.result(TIMEOUT).status == 200

    reply = in_background(guest.request, "DELETE", url)
    reviewer.decide(allow=False)
    assert reply.result(TIMEOUT).refusal == "gate_denied"
    assert [request.method for request in api.requests] == ["GET", "DELETE"]
    guest.finish()
    assert [entry.get("gate") for entry in guest.audit_log()] == [None, "request", "request"]


def test_a_client_that_gave_up_waiting_gets_the_reply_when_it_tries_again(job, api, reviewer):
    api.serve(lambda request: f"paid {request.body.decode()}")
    guest = job(ask=[{"request": f"POST {api.url}/pay", "body": "[0-9]{3}"}])
    assert guest.post(f"{api.url}/pay", b"few").refusal == "not_allowed"
    with closing(guest.connect(api.url)) as impatient:
        impatient.request("POST", "/pay", b"500")
        eventually(reviewer.waiting)
    assert reviewer.decide(allow=True)["detail"].endswith("/pay, whose body matches [0-9]{3}")
    assert guest.post(f"{api.url}/pay", b"500").text == "paid 500"
    assert len(api.requests) == 1


def test_what_is_withdrawn_while_a_request_is_held_stays_withdrawn(
    job, api, reviewer, in_background
):
    api.serve()
    guest = job(ask=[api.name])
    reply = in_background(guest.get, api.url)
    eventually(reviewer.waiting)
    reviewer.restrict(guest, deny=[api.name])
    reviewer.decide(allow=True)
    assert reply.result(TIMEOUT).refusal == "restricted"
    assert api.requests == []


def test_the_install_gate_holds_whichever_program_downloads(job, api, reviewer, in_background):
    api.serve()
    wheel = f"{api.url}/files/left_pad-1.0-py3-none-any.whl"
    denied = job(allow=[api.name], gates={"install": "deny"})
    assert denied.get(wheel).refusal == "install_gate"
    assert denied.get(f"{api.url}/data.json").status == 200

    asked = job(allow=[api.name], gates={"install": "ask"})
    replies = [in_background(asked.get, url) for url in (wheel, f"{api.url}/simple/left-pad/")]
    eventually(reviewer.waiting)
    assert len(api.requests) == 1
    assert reviewer.decide(allow=True)["kind"] == "install"
    assert [reply.result(TIMEOUT).status for reply in replies] == [200, 200]


def test_a_restriction_holds_at_once_and_cuts_what_is_open(job, api, other, reviewer):
    api.serve_tcp(endless), api.serve_tcp(endless, 5432), api.serve(port=80), other.serve()
    guest = job(allow=["*", f"tcp://{api.name}:5432"])
    stream, tunnel, plain = opened(guest, api), guest.dial(api.name, 5432), f"http://{api.name}"
    tunnel.sendall(b"hello")
    assert tunnel.recv(65536)
    kept = guest.connect(plain)
    assert guest.get(plain, over=kept).status == 200
    reviewer.restrict(guest, deny=[api.name])
    assert guest.get(plain, over=kept).refusal == "restricted"
    assert not read_all(stream).endswith(b"0\r\n\r\n")
    assert read_all(tunnel) == b""
    assert guest.get(other.url).status == 200


def test_a_run_that_is_revoked_loses_its_network_before_its_job_has_stopped(ctx, tenant, job, api):
    api.serve_tcp(endless)
    guest = job(allow=[api.name])
    stream = opened(guest, api)
    with ctx.db.write(tenant.id) as tx:
        control.stop_runs(ctx, tx, tenant.id, "test", Outcome(Status.CANCELLED, Reason.REVOKED))
    assert not read_all(stream).endswith(b"0\r\n\r\n")
    assert (guest.get(api.url).refusal, guest.run.status) == ("token", Status.RUNNING)


def test_a_restriction_also_closes_the_connections_kept_for_reuse(job, api, reviewer):
    threads = []  # The server has one for as long as a connection is open.
    api.serve(lambda request: threads.append(threading.current_thread()) or "ok")
    guest = job(allow=[api.name])
    guest.get(api.url)
    reviewer.restrict(guest, deny=[api.name])
    eventually(lambda: not threads[0].is_alive(), timeout=20)  # Idle ones go after 30 s anyway.


def test_a_request_that_waits_for_its_reply_is_told_why_it_was_cut(
    job, api, reviewer, in_background
):
    arrived = []
    api.serve_tcp(lambda peer: (arrived.append(peer.recv(65536)), read_all(peer)))
    guest = job(allow=[api.name])
    reply = in_background(guest.get, api.url)
    eventually(lambda: arrived)
    reviewer.restrict(guest, deny=[api.name])
    assert reply.result(TIMEOUT).refusal == "restricted"


@pytest.mark.parametrize("change", ["revoke", "remove", "replace"])
def test_withdrawing_a_secret_closes_the_connections_that_used_it(
    ctx, operator, job, api, reviewer, secret, change
):
    api.serve_tcp(endless)
    secret("API_KEY", api.name)
    guest = job(allow=[api.name], secrets=["API_KEY"])
    stream = opened(guest, api, f"Authorization: Bearer {guest.env['API_KEY']}\r\n")
    if change == "revoke":
        reviewer.restrict(guest, revoke=["API_KEY"])
    elif change == "remove":
        secret_store.remove(ctx, operator, "acme", "API_KEY")
    else:
        secret("API_KEY", api.name)
    again = guest.begin("GET", api.url, None, bearer(guest.env["API_KEY"]))
    assert again.status == (200 if change == "replace" else 403)
    assert not read_all(stream).endswith(b"0\r\n\r\n")


def test_using_a_secret_narrows_the_run_for_good(ctx, job, gateway, api, other, secret):
    api.serve(), other.serve_tcp(endless)
    secret("MAIL_KEY", api.name)
    narrow = [{"secret": "MAIL_KEY", "allow": [f"{api.name}/drafts"]}]
    guest = job(allow=["*"], secrets=["MAIL_KEY"], narrow=narrow)
    assert guest.get(f"{api.url}/status").status == 200
    stream = opened(guest, other)
    assert guest.get(f"{api.url}/inbox", bearer(guest.env["MAIL_KEY"])).status == 200
    assert guest.get(other.url).refusal == "narrowed"
    assert guest.get(f"{api.url}/drafts", bearer(guest.env["MAIL_KEY"])).status == 200
    assert not read_all(stream).endswith(b"0\r\n\r\n")
    assert guest.audit_log("run.narrowed") == [{"after": "MAIL_KEY", "allow": narrow[0]["allow"]}]

    guest.finish()
    retried = job(next_attempt(ctx, guest.attempt))
    assert retried.get(other.url).refusal == "narrowed"
    gateway.close()
    with closing(HostGateway(ctx)) as restarted:
        restarted.open(retried.attempt, retried.sandbox_id, retried.path)
        assert retried.get(other.url).refusal == "narrowed"


def test_reaching_a_host_narrows_only_that_run(job, api, other):
    api.serve(), other.serve()
    guest, bystander = (job(allow=["*"], narrow=[{"host": "*.example.test"}]) for _ in range(2))
    assert [guest.get(url).status for url in (other.url, api.url, other.url)] == [200, 200, 403]
    assert bystander.get(other.url).status == 200


def test_a_leak_can_revoke_a_runs_secrets(job, api, secret, notifications_of):
    api.serve()
    secret("API_KEY", api.name)
    guest = job(allow=[api.name], secrets=["API_KEY"], alarms={"on_leak": "revoke"})
    assert guest.get(api.url, bearer(guest.env["API_KEY"])).status == 200
    assert guest.post(api.url, KEY).refusal == "leak"
    assert guest.get(api.url, bearer(guest.env["API_KEY"])).refusal == "secret_revoked"
    assert guest.run.restrictions == {"revoke": ["API_KEY"]}
    assert [notification.title for notification in notifications_of("alarm")] == [
        "nightly lost its secrets"
    ]


def test_a_burst_of_denials_can_pause_a_run_and_nothing_leaves_until_it_is_resumed(
    ctx, operator, job, api, other, in_background
):
    other.serve(lambda request: guest.run.status)
    guest = job(allow=[other.name], alarms={"on_denials": "pause", "denials": 3})
    states = [(guest.get(api.url).status, guest.run.status) for _ in range(3)]
    assert states == [(403, Status.RUNNING), (403, Status.RUNNING), (403, Status.PAUSED)]
    reply = in_background(guest.get, other.url)
    eventually(lambda: guest.run.egress_denied == 3)
    control.resume(ctx, operator, "acme", guest.run_id)
    assert reply.result(TIMEOUT).text == Status.RUNNING


def test_asking_notifies_and_reminds_every_channel_once(
    ctx, operator, tenant, job, notifications_of, other
):
    channels.add(ctx, operator, tenant.name, "pager", f"jsons://{other.name}/pager")
    guest = job(notify=["ops"], gates={"install": "ask"}, gate_timeout="2h")
    gate = gates.ask(ctx, guest.attempt, "install", "pip install left-pad", "first")
    for minutes in (30, 70, 80):
        later = gate.asked_at + timedelta(minutes=minutes)
        ctx.now = lambda later=later: later
        gates.remind_and_expire(ctx)

    assert sorted(
        (notification.channel, "still waits" in notification.title)
        for notification in notifications_of("gate")
    ) == [
        ("ops", False),
        ("ops", True),
        ("pager", True),
    ]
    assert all(
        f"midwatch gates allow {gate.id}" in notification.body
        for notification in notifications_of("gate")
    )
