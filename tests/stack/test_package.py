"""The package as it is installed elsewhere, with nothing of this checkout in reach."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.cli import Cli

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it is now, committed in a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(None, listed.split("\0")):
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@midwatch.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=all"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, repository)
    return next(folder.glob("*.whl"))


def installed(source, folder):
    """A new environment's `midwatch`. It borrows our dependencies, but not our editable install."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin" / "python"
    run(python, *PIP[1:], "install", *OFFLINE, "--ignore-installed", source, cwd=folder)
    where = run(python, "-c", "import midwatch.worker as w; print(w.__file__)", cwd=folder)
    assert Path(where).is_relative_to(packages)
    return folder / "bin" / "midwatch"


def test_the_wheel_holds_every_file_of_the_package(repository, wheel):
    sources = {
        str(Path(folder, name).relative_to(repository))
        for folder, _, names in os.walk(repository / "midwatch", followlinks=True)
        for name in names
    }
    with zipfile.ZipFile(wheel) as archive:
        assert sources - set(archive.namelist()) == set()


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_package(origin, repository, wheel, dockerd, tmp_path):
    source = wheel if origin == "wheel" else f"git+{repository.as_uri()}"
    env = {
        "MIDWATCH_HOME": str(tmp_path / "home"),
        "MIDWATCH_DOCKER_HOST": dockerd.docker_host,
        "MIDWATCH_BASE_IMAGE": dockerd.base_image,
    }
    midwatch = Cli(tmp_path, env, program=installed(source, tmp_path / "venv"))
    try:
        assert midwatch("demo", json=True)["status"] == "succeeded"
    finally:
        midwatch("down")


@pytest.mark.parametrize("lock", ["requirements.lock", "requirements-dev.lock"])
def test_the_lock_meets_the_projects_requirements_and_names_no_address(lock):
    project, text = tomllib.loads((ROOT / "pyproject.toml").read_text()), (ROOT / lock).read_text()
    pins = [line.split()[0].split("==") for line in text.splitlines() if line[0].isalnum()]
    wanted = project["project"]["dependencies"]
    wanted += project["dependency-groups"]["dev"] if "dev" in lock else []
    for need in map(Requirement, wanted):
        versions = [version for name, version in pins if name == canonicalize_name(need.name)]
        assert any(map(need.specifier.contains, versions)), f"run ./dev lock for {need}"
    assert "://" not in text


ON_WINDOWS = """
import importlib, pkgutil, sys
import httpx, typer, tzlocal
for name in ("fcntl", "grp", "pwd", "resource", "termios", "uvloop"):
    sys.modules[name] = None
from midwatch import cli, client
for package in (cli, client):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
sys.platform = "win32"
cli.main.main()
"""


def test_without_unix_modules_the_client_loads_and_the_server_says_what_to_do(tmp_path):
    run(sys.executable, "-c", ON_WINDOWS, "init", tmp_path)
    assert (tmp_path / "midwatch.yaml").exists()
    for command in ("up", "status", "worker"):
        argv = [sys.executable, "-c", ON_WINDOWS, command]
        done = subprocess.run(argv, capture_output=True, text=True)
        assert (done.returncode, done.stderr[:23]) == (1, "The server needs Linux;")
