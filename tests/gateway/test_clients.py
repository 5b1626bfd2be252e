"""Real clients in a real sandbox, none of them told of a proxy or a CA."""

import base64
import queue
import subprocess
import time
from contextlib import ExitStack, closing
from functools import cache

import pytest

from midwatch.gateway.session import Limits
from midwatch.service.runs import gates
from tests.gateway.guest import TIMEOUT, read_all
from tests.gateway.servers import echoing_websocket, git_server, package_index
from tests.support import eventually
from tests.support.runs import workflow

REAL = "real-5f1c9a7e3b2d4c6a8e0f"

PYTHON_CLIENTS = """
import os, socket, ssl, urllib.request
import httpx, requests, websockets.sync.client

url, host = os.environ["URL"], os.environ["URL"].removeprefix("https://")
key = {"Authorization": "Bearer " + os.environ["API_KEY"]}
strict = ssl.create_default_context()
strict.verify_flags |= ssl.VERIFY_X509_STRICT
request = urllib.request.Request(url + "/urllib", headers=key)
print(urllib.request.urlopen(request, context=strict).read().decode())
print(requests.get(url + "/requests", headers=key).text)
print(httpx.get(url + "/httpx", headers=key).text)

address = socket.getaddrinfo(host, 5432, socket.AF_INET, flags=socket.AI_ADDRCONFIG)[0][-1]
with socket.create_connection(address) as raw:
    raw.sendall(bytes(5_000_000))
    raw.shutdown(socket.SHUT_WR)
    print(raw.makefile().read())

with websockets.sync.client.connect(os.environ["LIVE"], additional_headers=key) as peer:
    peer.send("echo")
    print(peer.recv(), peer.recv())
"""
FLOOD = """
import http.client, ssl, sys, threading

def flood(tls):
    connection = http.client.HTTPSConnection(sys.argv[1], context=tls)
    while connection.request("GET", "/") or connection.getresponse().read() == b"more":
        pass

for tls in [ssl.create_default_context()] * 32:
    threading.Thread(target=flood, args=[tls]).start()
"""
NODE_CLIENT = """
const headers = {Authorization: "Bearer " + process.env.API_KEY};
fetch(process.env.URL + "/node", {headers}).then(reply => reply.text()).then(console.log);
"""


def test_the_usual_clients_work_unchanged(midwatch, upstreams):
    api = upstreams.host().serve(lambda request: request.target)
    api.serve_tcp(lambda peer: peer.sendall(b"%d" % len(read_all(peer))), 5432)
    files, live = upstreams.host(), upstreams.host()
    index = upstreams.host().serve(package_index(files.url))
    files.serve(package_index(files.url))
    midwatch("secret", "set", "API_KEY", "--host", f"{api.name},{live.name}", input=REAL)
    task = midwatch.task(
        command="""
            pip install requests httpx websockets >&2
            curl -sS -w '\\n' -H "Authorization: Bearer $API_KEY" "$URL/curl"
            node -e "$NODE_CLIENT"
            python3 -c "$PYTHON_CLIENTS"
        """,
        env={
            "URL": api.url,
            "LIVE": f"wss://{live.name}/",
            "PIP_INDEX_URL": f"{index.url}/simple",
            "NODE_CLIENT": NODE_CLIENT,
            "PYTHON_CLIENTS": PYTHON_CLIENTS,
        },
        allow=[api.name, index.name, files.name, live.name, f"tcp://{api.name}:5432"],
        secrets=["API_KEY"],
    )
    with echoing_websocket(live) as handshakes:
        printed = midwatch("run", task).stdout.split()
    assert handshakes == [f"Bearer {REAL}"]
    assert printed == [
        "/curl",
        "/node",
        "/urllib",
        "/requests",
        "/httpx",
        "5000000",
        "hello",
        "echo",
    ]
    assert {request.headers["Authorization"] for request in api.requests} == {f"Bearer {REAL}"}
    assert any("/requests-" in request.target for request in files.requests)


def test_git_clones_and_pushes_with_a_placeholder(midwatch, upstreams, tmp_path):
    def git(*arguments):
        argv = ["git", "-C", tmp_path / "notes.git", *arguments]
        return subprocess.run(argv, check=True, capture_output=True, text=True).stdout

    (tmp_path / "notes.git").mkdir()
    git("init", "--bare", "--initial-branch=main")
    login = "Basic " + base64.b64encode(f"job:{REAL}".encode()).decode()
    server = upstreams.host().serve(git_server(tmp_path, login))
    midwatch("secret", "set", "GIT_KEY", "--host", server.name, input=REAL)
    script = f"""
        cd /tmp; url="https://job:$GIT_KEY@{server.name}/notes.git"
        git clone -q "$url" first
        head -c 3000000 /dev/urandom > first/big
        git -C first add big
        git -C first -c user.name=job -c user.email=job@example.test commit -qm Add
        git -C first push -q origin HEAD:main
        git clone -q "$url" second
        git hash-object second/big
    """
    task = midwatch.task(command=script, allow=[server.name], secrets=["GIT_KEY"])
    assert midwatch("run", task).stdout == git("rev-parse", "main:big")


def test_what_is_not_allowed_is_refused_and_the_owner_learns_why(midwatch, upstreams, tmp_path):
    elsewhere = upstreams.host().serve()
    api = upstreams.host().serve(lambda request: (302, {"Location": f"{elsewhere.url}/next"}, ""))
    midwatch("secret", "set", "API_KEY", "--host", api.name, input=REAL)
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / ".env").write_text("PORT=8080\nDB_PASSWORD=tr0ub4dor-horse-staple\n")
    midwatch("files", "push", "project")
    script = f"""
        curl -sS --location-trusted -w '%{{http_code}}\\n' -H "X-Key: $API_KEY" {api.url}/start
        jq -Rs '{{prompt: .}}' .env | curl -sS -w '%{{http_code}}\\n' -d @- {api.url}/chat
        curl -s -w '%{{http_code}}\\n' -o /dev/null --path-as-is {api.url}/start/../admin
        curl -s -w '%{{http_code}}\\n' -o /dev/null -H 'Host: {elsewhere.name}' {api.url}
        head -c 1 < /dev/tcp/{elsewhere.name}/22 || true
    """
    allow = [f"{api.url}/start/**", f"{api.url}/start", f"{api.url}/chat"]
    done = midwatch("run", midwatch.task(command=script, allow=allow, secrets=["API_KEY"]))
    redirected, first_status, leaked, *statuses = done.stdout.splitlines()
    assert [first_status, *statuses] == ["403"] * 4
    assert redirected.endswith(f"`allow`: {elsewhere.name}")
    assert "DB_PASSWORD in .env" in leaked
    assert ([request.target for request in api.requests], elsewhere.requests) == (["/start"], [])

    [record] = midwatch("runs", json=True)
    assert record["egress"] == {"allowed": 1, "denied": 5}
    shown = midwatch("show", record["id"])
    for output in (done.stderr, shown.stdout + shown.stderr):
        assert f"tcp://{elsewhere.name}:22" in output


def test_a_request_outlasts_its_clients_timeout_at_a_gate_and_events_stream(midwatch, upstreams):
    received = queue.Queue()

    def events():
        for number in range(2):
            yield b"data: %d\n" % number
            received.get(timeout=TIMEOUT)

    def answer(request):
        return events() if request.method == "GET" else received.get(timeout=TIMEOUT)

    api = upstreams.host().serve(answer)
    script = f"""
        curl -sSN {api.url}/events
        curl -s --max-time 2 -X DELETE {api.url}/items/7 || echo "curl exited with $?"
        curl -sS -X DELETE {api.url}/items/7
    """
    task = midwatch.task(command=script, allow=[api.name], ask=[f"DELETE {api.url}/**"])
    with midwatch.start("run", task) as run, ExitStack() as exits:
        exits.callback(run.kill)
        for number in range(2):
            assert run.stdout.readline() == f"data: {number}\n"
            received.put(number)
        [gate] = eventually(lambda: midwatch("gates", json=True))
        midwatch("gates", "allow", gate["id"])
        assert run.stdout.readline() == "curl exited with 28\n"
        received.put("gone\n")  # The server replies only after the client has timed out.
        output, errors = run.communicate(timeout=TIMEOUT)
    assert (run.returncode, output) == (0, "gone\n"), errors
    assert [request.method for request in api.requests] == ["GET", "DELETE"]


@pytest.mark.parametrize("limits", [Limits(resume_seconds=3600)])
def test_a_reply_is_kept_for_a_client_that_gives_up_just_after_its_gate(
    ctx, operator, tenant, job, api
):
    api.serve(lambda _: "paid")
    guest = job(ask=[f"POST {api.url}/pay"])
    with closing(guest.connect(api.url)) as client:
        client.request("POST", "/pay", b"500")
        [gate] = eventually(lambda: gates.waiting(ctx, operator, tenant.name, None, 1)["items"])
        gates.decide(ctx, operator, tenant.name, gate["id"], allow=True)
        eventually(lambda: api.requests)
    assert guest.post(f"{api.url}/pay", b"500").text == "paid"
    assert len(api.requests) == 1


def test_a_flood_does_not_keep_the_worker_from_its_heartbeats(midwatch, stack, upstreams):
    began = cache(time.monotonic)  # At the first request. A step may be silent for six seconds.
    api = upstreams.host().serve(lambda _: "more" if began() + 7 > time.monotonic() else "enough")
    task = midwatch.task(command=["python3", "-c", FLOOD, api.name], allow=[api.name])
    record = midwatch("run", task, json=True)
    assert record["egress"]["allowed"] > 32

    events = workflow(stack, record, lambda handle: handle.fetch_history()).events
    assert max(event.activity_task_started_event_attributes.attempt for event in events) == 1


def test_a_job_outlives_its_tokens_without_noticing(new_stack, upstreams, tmp_path):
    api = upstreams.host().serve()
    script = f"""
        first=$(cat "$MIDWATCH_TOKEN_FILE")
        until curl -sS -H "Authorization: Bearer $first" {api.url} | grep -q "token has expired"; do
            curl -fsS {api.url} -o /dev/null || exit 1
            sleep 0.3
        done
        test "$(cat "$MIDWATCH_TOKEN_FILE")" != "$first" && curl -fsS {api.url} -o /dev/null
    """
    with closing(new_stack(token_ttl=15).new_tenant(tmp_path)) as midwatch:
        task = midwatch.task(command=script, allow=[api.name])
        assert midwatch("run", task, json=True)["status"] == "succeeded"
