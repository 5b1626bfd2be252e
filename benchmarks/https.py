"""HTTPS requests a second, the gateway beside mitmproxy: `./dev bench https [ROUNDS]`.

The gateway is that of a real stack, with rules, leak check, swap, scrubbing and audit, and with
transcripts on. mitmproxy only swaps the header. Client, relay, image and server are the same for
both. mitmproxy cannot listen on a unix socket, so a thread of this process passes its
connections on.
"""

import json
import select
import socket
import subprocess
import sys
import tempfile
import threading
import venv
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

from benchmarks._bench import stack_on
from midwatch.gateway.listener import listen
from midwatch.model.units import MiB
from midwatch.sandbox.registry import Sandboxes
from midwatch.sandbox.types import SandboxSpec
from midwatch.sandbox_image.network import pipes, preamble
from midwatch.settings import Settings
from midwatch.stack.ports import LOOPBACK, free_port
from tests.sandbox import jobs
from tests.support import eventually, services
from tests.support.authority import Authority

HOST, KEY = "api.bench.test", "sk-proj-" + "Zq3xT9vLm2Kd8RwYb5Nc7HfJ1sPa4UeG6oXi" * 2
SECONDS = 5
PARTS = Path(__file__).with_name("https_parts")
PEER_HOME = Path(__file__).parent.parent / ".venv" / "peers" / "mitmproxy"
CLIENT = {"CLIENT": (PARTS / "client.py").read_text(), "HOST": HOST}


def client(*arguments):
    return f'python3 -c "$CLIENT" {" ".join(map(str, arguments))}'


def mitmdump():
    """It has an environment of its own, as it needs an older `cryptography` than Midwatch."""
    program = PEER_HOME / "bin" / "mitmdump"
    if not program.exists():
        print(f"Installing mitmproxy in {PEER_HOME}", file=sys.stderr)
        venv.create(PEER_HOME, with_pip=True)
        subprocess.run([PEER_HOME / "bin" / "pip", "install", "-q", "mitmproxy"], check=True)
    return program


@contextmanager
def listening(port, *argv):
    def answers():
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, port)) == 0

    with subprocess.Popen(list(map(str, argv))) as process:
        try:
            eventually(answers)
            yield
        finally:
            process.terminate()


@contextmanager
def bridged(path, port):
    """Take the relay's connections at `path`, and pass them to a TCP port without the preamble."""
    poller, done = pipes.Poller(), threading.Event()

    def accept():
        near, far = listener.accept()[0], socket.create_connection((LOOPBACK, port))
        size = preamble.length_after(near.recv(preamble.PREFIX_SIZE, socket.MSG_WAITALL))
        near.recv(size, socket.MSG_WAITALL)
        far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        near.setblocking(False)
        far.setblocking(False)
        pipes.join(poller, near, far, b"")

    def serve():
        while not done.is_set():
            poller.poll(0.1)

    with listen(path) as listener:
        poller.watch(listener, select.EPOLLIN, accept)
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def through_peer(sandboxes, port, ca_pem):
    sandbox = sandboxes.create(SandboxSpec("default", 512 * MiB, 4))
    try:
        with bridged(sandbox.gateway_socket, port):
            env = CLIENT | {"OPENAI_API_KEY": "placeholder"}
            result = jobs.run(sandbox, client("rate", SECONDS), env=env, ca_pem=ca_pem, ports=[443])
    finally:
        sandboxes.remove(sandbox.id)
    assert result.code == 0, result.stderr
    return json.loads(result.stdout)


def main(rounds=9):
    with ExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory()))
        authority, port, peer_port = Authority(folder), free_port(), free_port()
        server = (sys.executable, PARTS / "server.py", port, authority.issue(HOST), KEY)
        exits.enter_context(listening(port, *server))
        options = {
            "confdir": folder,
            "keep_host_header": "true",
            "ssl_insecure": "true",  # It dials an address, which is not on the certificate.
            "real_key": KEY,
        }
        peer = [mitmdump(), "-q", "-s", PARTS / "swap.py"]
        peer += ["--mode", f"reverse:https://{LOOPBACK}:{port}@{LOOPBACK}:{peer_port}"]
        peer += [f"--set={name}={value}" for name, value in options.items()]
        exits.enter_context(listening(peer_port, *peer))
        peer_ca = (folder / "mitmproxy-ca-cert.pem").read_text()

        dockerd = exits.enter_context(services.dockerd())
        mapped = {f"{HOST}:443": f"{LOOPBACK}:{port}"}
        stack = exits.enter_context(
            stack_on(dockerd, pool_size=0, egress_hosts=mapped, egress_ca_file=authority.file)
        )
        midwatch = exits.enter_context(closing(stack.new_tenant(folder)))
        midwatch("secret", "set", "OPENAI_API_KEY", "--host", HOST, input=KEY)
        (folder / "project").mkdir()
        (folder / "project" / ".env").write_text("DB_PASSWORD=tr0ub4dor-horse-staple\n")
        midwatch("files", "push", "project")
        keys = {"env": CLIENT, "allow": [HOST], "secrets": ["OPENAI_API_KEY"], "transcript": True}
        rate = midwatch.task(command=client("rate", SECONDS), **keys)
        apart = Settings(home=folder / "peer", **dockerd.settings)
        sandboxes = exits.enter_context(closing(Sandboxes(apart, "bench", "peer")))

        ours, theirs = [], []
        for _ in range(rounds):
            ours.append(json.loads(midwatch("run", rate).stdout))
            theirs.append(through_peer(sandboxes, peer_port, peer_ca))
        events = midwatch("run", midwatch.task(command=client("events"), **keys)).stdout
        answer = midwatch(
            "run", midwatch.task(command=client("tokens"), budget=1, **keys), json=True
        )
        tokens = midwatch("logs", answer["id"]).stdout
        recorded = midwatch("transcript", answer["id"], json=True)[-1]["text"]
        assert len(recorded.split()) == len(json.loads(tokens)), recorded

    report(ours, theirs, json.loads(events), json.loads(tokens))


def report(ours, theirs, events, tokens):
    version = subprocess.run([mitmdump(), "--version"], capture_output=True, text=True).stdout
    for name, rates in {"Midwatch": ours, version.partition("\n")[0]: theirs}.items():
        print(f"{name:20} {median(rates):6.0f} a second ({min(rates):.0f} to {max(rates):.0f})")
    print(f"Ratio: {median(ours) / median(theirs):.2f}, and it must reach 3")
    print(f"A streamed event is read after {median(events):.1f} ms (at most {max(events):.1f})")
    print(
        f"A metered and recorded token is read after {median(tokens):.1f} ms "
        f"(at most {max(tokens):.1f}), and the median must be under 5"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
