"""Images, and the refusal to run without gVisor."""

import shutil
from contextlib import closing

import pytest

from midwatch.model.errors import Invalid, NotFound, Unavailable
from midwatch.model.units import MiB
from midwatch.sandbox import engine, image, runtime
from midwatch.sandbox.types import SandboxSpec
from tests.sandbox.jobs import SPEC, run


@pytest.fixture
def docker(host_settings):
    with closing(engine.connect(host_settings)) as api:
        yield api


def test_the_default_image_has_current_tools(sandbox):
    script = """
        . /etc/os-release; echo $VERSION_ID
        node -p 'parseInt(process.versions.node)'
        pg_dump --version | grep -oE '[0-9]+' | sed -n 1p
        npx --version >&2; uv --version >&2; ssh -V
    """
    result = run(sandbox, script)
    assert (result.code, result.lines) == (0, ["13", "24", "18"]), result.stderr


def test_a_changed_agent_is_a_new_thin_layer_on_the_same_packages(
    host_settings, built, docker, monkeypatch
):
    assert image.ensure(host_settings) == built
    changed = image._agent_files() | {"midwatch/__init__.py": b"# Changed.\n"}
    monkeypatch.setattr(image, "_agent_files", lambda: changed)
    monkeypatch.setattr(image, "agent_tag", image.agent_tag.__wrapped__)
    rebuilt = image.ensure(host_settings)
    old, new = (docker.inspect_image(tag)["RootFS"]["Layers"] for tag in (built, rebuilt))
    docker.remove_image(rebuilt)
    assert old[:-2] == new[:-2]
    assert old[-2:] != new[-2:]


def test_an_operators_image_runs_and_a_failed_build_does_not_replace_it(
    host_settings, sandboxes, docker, tmp_path
):
    folder = tmp_path / "image"
    folder.mkdir()
    recipe = (
        "FROM midwatch-base\nENV FLAVOUR=own\nRUN echo baked > /baked\nUSER nobody\nCMD false\n"
    )
    (folder / "Dockerfile").write_text(recipe)
    built = image.build(host_settings, "Own.1", folder)
    try:
        (folder / "Dockerfile").write_text("FROM midwatch-base\nRUN echo no such package; exit 9\n")
        with pytest.raises(Invalid, match=r"did not build \(no such package\)"):
            image.build(host_settings, "Own.1", folder)
        (folder / "Dockerfile").write_text("FROM midwatch-base\nRUNN true\n")
        with pytest.raises(Invalid, match=r"did not build .*line 2.*RUNN"):
            image.build(host_settings, "Own.1", folder)
        assert built in image.described(host_settings)
        assert {"default", "Own.1"} <= set(sandboxes.images())
        sandbox = sandboxes.create(SandboxSpec("Own.1", 256 * MiB, None))
        assert sandbox.image_id == built["id"]
        assert run(sandbox, "echo $FLAVOUR $(cat /baked) $(id -un)").stdout == b"own baked job\n"
    finally:
        docker.remove_image("midwatch-own:Own.1", noprune=True)
    with pytest.raises(NotFound, match=r"midwatch image build Own\.1 DIR"):
        sandboxes.create(SandboxSpec("Own.1", 256 * MiB, None))


@pytest.mark.parametrize(
    ("name", "message"),
    [("default", "Midwatch's own"), ("a/b", "not a valid image name"), ("ok", "no Dockerfile")],
)
def test_a_build_that_cannot_work_is_refused(host_settings, tmp_path, name, message):
    with pytest.raises(Invalid, match=message):
        image.build(host_settings, name, tmp_path)


@pytest.mark.parametrize("overrides", [{"runtime": "runc"}, {"runtime": "absent"}])
def test_nothing_starts_without_runsc(sandboxes):
    with pytest.raises(Unavailable, match=r"only under gVisor.*apt-get install runsc"):
        sandboxes.create(SPEC)
    assert sandboxes.ids() == []


def test_a_runtime_is_not_taken_for_runsc_by_its_name(tmp_path):
    (tmp_path / "runsc").symlink_to(shutil.which("runc"))
    registered = {"r": runtime.registration(str(tmp_path / "runsc"), tmp_path / "trace.json")}
    with pytest.raises(Unavailable, match="only under gVisor"):
        runtime.check("r", registered)
    with pytest.raises(Unavailable, match="lacks --network=none"):
        runtime.check("r", {"r": {"path": shutil.which("runsc"), "runtimeArgs": []}})
    with pytest.raises(Unavailable, match="only under gVisor"):
        runtime.check_kernel("6.1.0-37-amd64 #1 SMP PREEMPT_DYNAMIC Debian 6.1.140-1 (2025-05-22)")
