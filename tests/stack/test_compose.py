"""docker-compose.yml, brought up on images that are built here from the same programs."""

import json
import os
import secrets
import shutil
import ssl
import subprocess
from contextlib import closing
from pathlib import Path

import docker
import pytest

from midwatch.sandbox import bootstrap, image
from midwatch.settings import Settings
from midwatch.stack import samples
from midwatch.stack.ports import free_port
from midwatch.stack.programs import Program
from tests.support import services, web
from tests.support.cli import Cli

ROOT = Path(__file__).parents[2]
COMPOSE = Program("docker-compose", "docker-compose", "5.5.1")
PASSWORDS = ("POSTGRES_PASSWORD", "MINIO_USER", "MINIO_PASSWORD")
PORTS = ("POSTGRES", "MINIO", "TEMPORAL", "TEMPORAL_UI", "API", "WORKER")


def compose(env, *arguments, files=("docker-compose.yml",), check=True):
    options = [f"--file={ROOT / name}" for name in files]
    argv = [COMPOSE.path(), "--env-file=/dev/null", *options, *arguments]
    done = subprocess.run(argv, env=os.environ | env, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0 or not check, done.stderr[-3000:]
    return done


def passwords():
    return {name: secrets.token_hex(16) for name in PASSWORDS}


@pytest.mark.parametrize("name", PASSWORDS)
def test_no_password_has_a_default(name):
    done = compose(passwords() | {name: ""}, "config", check=False)
    assert done.returncode != 0
    assert name in done.stderr


def test_each_service_is_pinned_checked_and_published_only_on_loopback():
    parts = json.loads(compose(passwords(), "config", "--format=json").stdout)["services"]
    assert set(parts) == {"postgres", "minio", "temporal", "api", "worker"}
    for part in parts.values():
        assert part["image"].rpartition(":")[2][0].isdecimal()
        assert part["healthcheck"]["test"]
    published = [port["host_ip"] for part in parts.values() for port in part.get("ports", ())]
    assert published == ["127.0.0.1"] * 3


@pytest.fixture
def images(dockerd, tmp_path):
    """Docker keeps the layers, so only the first test run waits for packages."""
    image.ensure(Settings(**dockerd.settings))
    substitutes = shutil.copytree(Path(__file__).with_name("compose"), tmp_path / "substitutes")
    shutil.copy(ssl.get_default_verify_paths().cafile, substitutes / "authorities.pem")
    with closing(docker.APIClient(dockerd.docker_host, timeout=900)) as api:

        def build(folder, dockerfile, target, base):
            tag = f"midwatch-compose-test:{target}"
            arguments = bootstrap.proxies() | {"BASE": base}
            options = {"network_mode": "host", "forcerm": True, "rm": True, "decode": True}
            source = {"path": str(folder), "dockerfile": dockerfile, "target": target}
            events = list(api.build(**source, **options, tag=tag, buildargs=arguments))
            assert "error" not in events[-1], "".join(e.get("stream", "") for e in events[-30:])
            return tag

        debian = services.packages_tag(dockerd)
        python = build(substitutes, "Dockerfile", "python", debian)
        built = {"POSTGRES_IMAGE": build(substitutes, "Dockerfile", "postgres", debian)}
        for target in ("minio", "temporal", "midwatch"):
            built[f"{target.upper()}_IMAGE"] = build(ROOT, "deploy/Dockerfile", target, python)
        yield built
        api.remove_image(built["MIDWATCH_IMAGE"], force=True)  # Each edit makes it anew.


@pytest.fixture
def deployment(dockerd, images, upstreams, tmp_path):
    env = passwords() | images | {f"{name}_PORT": str(free_port()) for name in PORTS}
    env |= {
        "COMPOSE_PROJECT_NAME": f"midwatch-test-{secrets.token_hex(4)}",
        "DOCKER_HOST": dockerd.docker_host,
        "DOCKER_SOCKET": dockerd.docker_host.removeprefix("unix://"),
        "SOCKET_FOLDER": str(dockerd.process.run_folder / "compose"),
    }
    # This dockerd's trace.json is in its own folder, not beside the sockets.
    volumes = [
        f"{dockerd.docker_data}:{dockerd.docker_data}",
        f"{upstreams.authority.file}:/ca.pem",
    ]
    hosts = json.dumps(upstreams.settings["egress_hosts"])
    egress = {"MIDWATCH_EGRESS_HOSTS": hosts, "MIDWATCH_EGRESS_CA_FILE": "/ca.pem"}
    worker = {"volumes": volumes, "environment": egress}
    (tmp_path / "more.yml").write_text(json.dumps({"services": {"worker": worker}}))
    files = ("docker-compose.yml", "deploy/host-network.yml", tmp_path / "more.yml")

    def run(*arguments):
        return compose(env, *arguments, files=files)

    yield run, env
    print(run("logs", "--tail=40").stdout)  # Shown if the test failed.
    run("down", "--volumes")
    (dockerd.docker_data / "trace.json").unlink()  # The worker's root owns it now.
    dockerd.process.configure()


def test_the_main_job_runs_through_compose(deployment, upstreams, tmp_path):
    run, env = deployment
    key = run("run", "--rm", "--no-TTY", "setup").stdout
    run("up", "--no-build", "--wait")

    url = f"http://127.0.0.1:{env['API_PORT']}"
    midwatch = Cli(tmp_path, {"MIDWATCH_HOME": str(tmp_path / "client")})
    midwatch("login", url, input=key)
    samples.write("demo", tmp_path)
    midwatch("files", "push", "files", "-w", "demo")
    [task] = midwatch("apply", json=True)
    midwatch("approve", task["name"], "--digest", task["digest"])
    assert "gVisor" in midwatch("run", task["name"]).stdout
    assert (
        "| Total    |  610.40 |"
        in midwatch("files", "cat", "reports/sales.md", "-w", "demo").stdout
    )

    api, real = upstreams.host().serve(), secrets.token_hex(16)
    midwatch("secret", "set", "KEY", "--host", api.name, input=real)
    keyed = ("bash", "-c", f'curl -fsS -H "X-Key: $KEY" {api.url}')
    midwatch("run", "--approve", "--allow", api.name, "--secret", "KEY", "--", *keyed)
    assert [request.headers["X-Key"] for request in api.requests] == [real]
    assert midwatch("usage", json=True)[0]["runs"] == 2

    assert "midwatch_hosts 1.0" in web.get(f"{url}/metrics").text
    of_worker = web.get(f"http://127.0.0.1:{env['WORKER_PORT']}/metrics").text
    assert 'midwatch_step_seconds_count{step="execute"} 2.0' in of_worker
    assert not [secret for secret in (key.strip(), real) if secret in run("logs").stdout]
