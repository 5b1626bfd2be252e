"""The real uv and npm in the real sandbox, against registries on loopback."""

import hashlib
import json
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from midwatch.sandbox.engine import connect
from midwatch.sandbox.layers import Layers
from midwatch.service.admin import backup
from midwatch.service.context import open_context
from midwatch.service.dependencies import packages
from midwatch.service.environments import layers
from midwatch.service.tasks import revisions
from midwatch.service.workspaces import unused_environments, verify
from tests.gateway.test_trust_stores import PYTHON_CLIENTS
from tests.review.test_commands import at_a_terminal
from tests.support import eventually, wheels
from tests.support.environments import layer_tags, remove_layers
from tests.support.registries import NpmRegistry, PythonIndex, npm_package, sdist, wheel
from tests.support.runs import workflow

ESM = {"index.js": "export const kind = 'esm'", "cli.js": "#!/usr/bin/env node\nconsole.log('ran')"}
JOB = """
python3 -c 'import alpha, beta, gamma; print(alpha.VERSION, beta.VERSION, gamma.VERSION)'
python3 -v -c 'import alpha' 2>&1 | grep -cE 'code object from.*(alpha.*pyc|environment.*py$)'
alpha-cli
bash -lc alpha-cli
node -p 'require("plain").version'
node /skill/job.mjs
modern
npx --no modern
for path in "$(command -v alpha-cli)" /node_modules/plain/new /node_modules/new; do
    ! touch "$path" 2>/dev/null || echo "wrote $path"
done
ls -A /workspace
"""
# It reports what it can see, and leaves what an environment must not hold.
INTRUDER = """
import json, os, urllib.error, urllib.request

def attempt(action):
    try:
        return str(action())
    except OSError as error:
        return type(error).__name__

seen = {
    "skill": [name for _, _, names in os.walk("/skill") for name in names],
    "workspace": sorted(os.listdir("/workspace")),
    "secret": "JOB_TOKEN" in os.environ,
    "etc": attempt(lambda: open("/etc/planted", "w")),
    "post": attempt(lambda: urllib.request.urlopen("%(index)s", b"data")),
    "internal": attempt(lambda: urllib.request.urlopen("%(internal)s/admin")),
}
os.chdir("/workspace/python")
if not os.path.exists("seen.json"):  # uv loads this once for each step of the build.
    json.dump(seen, open("seen.json", "w"))
    os.symlink("%(folder)s", "absolute")
    os.symlink("../" * 30 + "%(folder)s/file", "relative")
    os.mkfifo("fifo")
    for name in ("../planted", "/home/job/planted", ".wh..wh..opq", "setuid", "a\\nb"):
        open(name, "w").close()
    os.chmod("setuid", 0o4777)
    os.makedirs("deep/" * 80)
    os.symlink("/etc", "../node")
os.chdir(os.path.dirname(__file__))
"""


@pytest.fixture(scope="module")
def index(upstreams):
    files = [
        wheel("alpha", "1.0", requires=["beta; extra == 'more'"], command="alpha-cli"),
        *(wheel(name, version) for name in ("beta", "gamma") for version in ("1.0", "2.0")),
    ]
    return PythonIndex(upstreams.host(), files)


@pytest.fixture(scope="module")
def registry(upstreams):
    published = [
        *(npm_package("plain", version) for version in ("1.0.0", "1.1.0")),
        npm_package(
            "@acme/modern", "2.0.0", ESM, type="module", main="index.js", bin={"modern": "cli.js"}
        ),
    ]
    return NpmRegistry(upstreams.host(), published)


def skill_of(midwatch, files, name="skill"):
    (folder := midwatch.folder / name).mkdir()
    for path, content in files.items():
        (folder / path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def output(midwatch, task):
    record = midwatch.client.runs.wait(midwatch.client.runs.start(task)["id"])
    text = midwatch.client.runs.logs(record["id"]).decode()
    assert record["status"] == "succeeded", f"{record['message']}\n{text}"
    return text.splitlines()


def versions(listed):
    return {package["name"]: package["version"] for package in listed}


def test_declared_packages_are_there_from_the_first_run_and_stay_as_they_are(
    stack, midwatch, index, registry
):
    files = {
        "requirements.txt": "alpha[more]\r\n-r more.txt\r\n-c pins.txt\r\n".encode("utf-16"),
        "more.txt": "gamma\nabsent; sys_platform == 'win32'\n",
        "pins.txt": "beta<2\n",
        "job.mjs": "import {kind} from '@acme/modern'; console.log(kind)",
    }
    keys = {"python": "requirements.txt", "node": ["plain@1.0", "@acme/modern"]}
    keys |= {"index": index.url, "registry": registry.url}
    task = midwatch.task(command=JOB, skill=skill_of(midwatch, files), dependencies=keys)
    early = [midwatch.client.runs.start(task)["id"] for _ in range(2)]
    records = [midwatch.client.runs.wait(run) for run in early]

    expected = ["1.0 1.0 2.0", "1", "alpha 1.0", "alpha 1.0", "1.0.0", "esm", "ran", "ran"]
    assert [midwatch.client.runs.logs(run).decode().splitlines() for run in early] == [expected] * 2
    environment = midwatch.client.dependencies.get(task)
    assert {record["dependencies_digest"] for record in records} == {environment["digest"]}
    assert [record["egress"] for record in records] == [{"allowed": 0, "denied": 0}] * 2
    kinds = [entry["kind"] for entry in midwatch("audit", json=True)]
    assert kinds.count("dependencies.installed") == 1
    assert workflow(stack, environment["build"], lambda h: h.result()) == environment["digest"]
    assert midwatch("deps", task, json=True) == [
        {"ecosystem": "node", "name": "@acme/modern", "version": "2.0.0"},
        {"ecosystem": "node", "name": "plain", "version": "1.0.0"},
        {"ecosystem": "python", "name": "alpha", "version": "1.0"},
        {"ecosystem": "python", "name": "beta", "version": "1.0"},
        {"ecosystem": "python", "name": "gamma", "version": "2.0"},
    ]

    # A host that has never seen the environment takes it from storage, whatever the index has now.
    index.add(wheel("gamma", "3.0"))
    asked = len(index.host.requests)
    remove_layers(stack)
    assert (output(midwatch, task), len(index.host.requests)) == (expected, asked)
    assert midwatch("deps", task, "--update").stderr == "Updated gamma 2.0 -> 3.0\n"
    assert output(midwatch, task)[0] == "1.0 1.0 3.0"
    del index.files[wheel("gamma", "3.0")[0]]


def test_lock_files_and_script_blocks_are_honoured(midwatch, index, registry):
    name, content = wheel("beta", "1.0")
    digest = f"sha256:{hashlib.sha256(content).hexdigest()}"

    def project(host, **keys):
        lock = f"""version = 1
            requires-python = ">=3.11"
            [[package]]
            name = "job"
            version = "1"
            source = {{ editable = "." }}
            dependencies = [{{ name = "beta" }}]
            [[package]]
            name = "beta"
            version = "1.0"
            source = {{ registry = "{host}/simple" }}
            wheels = [{{ url = "{host}/files/{name}", hash = "{digest}" }}]"""
        text = '[project]\nname = "job"\nversion = "1"\ndependencies = ["beta"]\n'
        return {"pyproject.toml": text, "uv.lock": lock}, {"python": "pyproject.toml", **keys}

    package = {"dependencies": {"plain": "*"}, "scripts": {"postinstall": "exit 1"}}
    node = {"package.json": json.dumps(package), "package-lock.json": registry.lock(plain="1.0.0")}
    script = '# /// script\n# dependencies = ["beta<2"]\n# ///\nraise SystemExit(1)\n'
    cases = [
        (node, {"node": "package.json"}),
        project(index.host.url),
        project("https://elsewhere.upstream.test", index=index.url),
        ({"job.py": script}, {"python": "job.py", "index": index.url}),
        ({"r.txt": f"-i {index.url}\nbeta==1.0 --hash={digest}"}, {"python": "r.txt"}),
        ({"r.txt": f"-i {index.url}\nbeta==2.0 --hash={digest}"}, {"python": "r.txt"}),
    ]
    tasks = [
        midwatch.task(command="true", skill=skill_of(midwatch, files, f"s{n}"), dependencies=keys)
        for n, (files, keys) in enumerate(cases)
    ]
    *good, tampered = map(midwatch.client.dependencies.wait, tasks)
    found = [each["build"]["message"] or versions(each["packages"]) for each in good]
    assert found == [{"plain": "1.0.0"}, *[{"beta": "1.0"}] * 4]
    assert "Hash mismatch" in tampered["build"]["message"]


def test_a_failure_shows_at_approval_and_in_the_record(midwatch, index, registry):
    typo = {"command": "true", "dependencies": {"python": ["alhpa"], "index": index.url}}
    (midwatch.folder / "midwatch.yaml").write_text(yaml.safe_dump({"tasks": {"typo": typo}}))
    with at_a_terminal(midwatch, "apply") as (review, answer):
        assert "Installs the Python packages: alhpa." in review
        assert not any("alhpa" in request.target for request in index.host.requests)
        screen, code = answer("y")
    assert (code, "$ uv pip install" in screen, "Installing failed" in screen) == (1, True, True)

    record = midwatch("run", "typo", json=True, code=125)
    assert (record["status"], record["reason"], record["attempts"]) == ("failed", "dependencies", 0)
    assert "alhpa was not found in the package registry" in record["message"]
    assert "No solution found" in midwatch("deps", "typo", "--log").stdout

    index.add(sdist("native", "1.0", "import subprocess; subprocess.run(['gcc', 'native.c'])"))
    index.add(sdist("hungry", "1.0", "memory = b'x' * (1500 << 20)"))
    for keys, cause in (
        ({"python": ["hungry"], "index": index.url}, "more than 1GiB of memory"),
        ({"python": ["native"], "index": index.url}, "A package needs a compiler"),
        ({"node": ["plian"], "registry": registry.url}, "404 Not Found"),
    ):
        task = midwatch.task(command="true", dependencies=keys)
        assert cause in midwatch("deps", task, code=1).stderr


def test_a_private_index_gets_the_secret_and_the_installer_does_not(midwatch, upstreams):
    token, record = "the-real-token-4f9a1c", "require('fs').writeFileSync('seen', process.env.PKG)"
    private = PythonIndex(upstreams.host(), [wheel("ours", "1.0")], password=token)
    spy = npm_package("spy", "1.0.0", scripts={"postinstall": f'node -e "{record}"'})
    registry = NpmRegistry(upstreams.host(), [spy], token=token)
    midwatch.client.secrets.set("PKG", token, hosts=[private.host.name, registry.host.name])
    keys = {"python": ["ours"], "index": private.url, "node": ["spy"], "registry": registry.url}
    command = "python3 -c 'import ours'; echo ${PKG-unset}; cat /node_modules/spy/seen"

    task = midwatch.task(command=command, dependencies=keys | {"secret": "PKG"})
    in_the_job, in_the_installer = output(midwatch, task)
    assert (in_the_job, "midwatch" in in_the_installer.lower()) == ("unset", True)
    assert token not in in_the_installer

    files = {"r.txt": f"--index-url https://me:${{PKG}}@{private.host.name}/simple\nours\n"}
    keys = {"skill": skill_of(midwatch, files), "dependencies": {"python": "r.txt"}}
    task = midwatch.task(command="true", secrets=["PKG"], **keys)
    assert versions(midwatch("deps", task, json=True)) == {"ours": "1.0"}


def test_a_package_that_misbehaves_reaches_nothing_outside_its_environment(
    midwatch, index, upstreams, tmp_path
):
    internal, folder = upstreams.host().serve(), tmp_path / "on-the-host"
    folder.mkdir()
    (folder / "file").write_text("the host's")
    before = [path.stat() for path in (folder, folder / "file")]
    places = {"index": index.url, "internal": internal.url, "folder": folder}
    index.add(sdist("intruder", "1.0", INTRUDER % places))
    midwatch.client.secrets.set("JOB_TOKEN", "only-for-the-job", hosts=[index.host.name])
    look = "find /opt/environment/ ~ /workspace -maxdepth 1 -mindepth 1; "
    task = midwatch.task(
        command=f"""{look} cd /opt/environment/python; cat seen.json; echo
            stat -c '%a %U' setuid; cat relative absolute/file fifo 2>&- || echo unreadable""",
        skill=skill_of(midwatch, {"code.py": "private", "r.txt": "intruder"}),
        secrets=["JOB_TOKEN"],
        dependencies={"python": "r.txt", "index": index.url},
    )
    *listed, seen, mode, links = output(midwatch, task)

    assert sorted(listed) == ["/opt/environment/node", "/opt/environment/python"]
    assert (mode, links) == ("755 root", "unreadable")
    assert json.loads(seen) == {
        "skill": ["r.txt"],
        "workspace": ["python"],
        "secret": False,
        "etc": "PermissionError",
        "post": "HTTPError",
        "internal": "HTTPError",
    }
    assert (internal.requests, [r for r in index.host.requests if r.method == "POST"]) == ([], [])
    assert [path.stat() for path in (folder, folder / "file")] == before
    assert "Left out python/fifo" in midwatch("deps", task, "--log").stdout
    assert output(midwatch, midwatch.task(command="ls /opt/environment 2>/dev/null || true")) == []


def test_certifi_and_stripe_trust_the_gateway(midwatch, upstreams, index):
    api = upstreams.host().serve(lambda request: '{"object": "balance"}')
    index.add_folder(wheels.fetch(wheels.STRIPE))
    task = midwatch.task(
        command=["python3", "-c", PYTHON_CLIENTS],
        dependencies={"python": [wheels.STRIPE], "index": index.url},
        env={"URL": api.url},
        allow=[api.name],
    )
    assert output(midwatch, task) == ["200", "balance", "True"]


def test_an_image_with_another_python_gets_the_same_versions_again(
    stack, midwatch, index, tmp_path
):
    def build_image(step):
        (tmp_path / "Dockerfile").write_text(f"FROM midwatch-base\nRUN {step}\n")
        stack.cli("image", "build", "moving", tmp_path, timeout=900)

    index.add(wheel("delta", "1.0"))
    build_image("true")
    command = "python3 -c 'import delta, sys; print(delta.VERSION, sys._base_executable)'"
    keys = {"python": ["delta"], "index": index.url}
    task = midwatch.task(command=command, image="moving", dependencies=keys)
    assert output(midwatch, task)[0].startswith("1.0 /usr/bin/python3")

    index.add(wheel("delta", "2.0"))
    build_image("cp -L /usr/bin/python3 /usr/local/bin/")
    assert output(midwatch, task)[0].startswith("1.0 /usr/local/bin/python3")


@pytest.mark.timeout(900)  # Installing pandas takes minutes beside the other test groups.
def test_the_example_runs_survives_a_restore_and_takes_its_layer_with_it(
    new_stack, index, operator, tmp_path
):
    index.add_folder(wheels.fetch(*wheels.CHARTS))
    stack = new_stack(python_index=index.url)
    example = Path(shutil.copytree("examples/nightly-chart", tmp_path / "example"))
    with closing(stack.new_tenant(example)) as midwatch:
        midwatch("files", "push", "-w", "sales", "data")
        [task] = midwatch("apply", json=True)
        midwatch("approve", task["name"], "--digest", task["digest"])
        midwatch("run", task["name"], timeout=900)
        chart = midwatch.client.files.read("out/revenue.png", workspace="sales")
    assert chart.startswith(b"\x89PNG")

    backup.back_up(stack.ctx, tmp_path / "backup")
    elsewhere = {"home": tmp_path, "s3_bucket": "restored"}
    elsewhere["master_key_file"] = stack.settings.master_key_path
    with open_context(stack.settings.model_copy(update=elsewhere)) as restored:
        backup.restore(restored, tmp_path / "backup")
        assert verify.verify(restored, operator, midwatch.tenant)["ok"]
        found = packages.get(restored, operator, midwatch.tenant, task["name"])
    assert "pandas" in versions(found["packages"])

    def remove_unused():
        unused_environments.remove_all(stack.ctx)
        layers.remove_unused(stack.ctx, sandboxes)
        return layer_tags(stack)

    installation = stack.ctx.keyring.installation().mac("installation id", b"")[:8].hex()
    with connect(stack.settings) as docker:
        sandboxes = SimpleNamespace(layers=Layers(lambda: docker, stack.settings, installation))
        [layer] = [tag for tag in remove_unused() if installation in tag]
        revisions.remove(stack.ctx, operator, midwatch.tenant, task["name"])
        eventually(lambda: layer not in remove_unused())
