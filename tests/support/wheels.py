"""Wheels for a job to install. They are fetched on the host, and kept between test runs."""

import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

from midwatch.stack.programs import cache_folder

STRIPE = "stripe==17.2.0"
# What examples/nightly-chart declares.
CHARTS = (
    (Path(__file__).parents[2] / "examples/nightly-chart/chart/requirements.txt")
    .read_text()
    .split()
)
_IMAGE_PYTHON = "3.13"


def fetch(*requirements):
    """A folder with the wheels of these requirements and of all that they need."""
    folder = cache_folder() / "tests" / "wheels" / "-".join([*requirements, _IMAGE_PYTHON])
    if not (folder / ".fetched").exists():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        options = ["--python-version", _IMAGE_PYTHON, "--dest", folder]
        subprocess.run([*pip, *options, *requirements], check=True)
        (folder / ".fetched").touch()
    return folder


def links_page(folder):
    """An upstream's answer, for an installer's `--find-links`."""

    def answer(request):
        if request.target != "/":
            return (folder / unquote(request.target[1:])).read_bytes()
        links = (f'<a href="/{wheel.name}">{wheel.name}</a>' for wheel in folder.glob("*.whl"))
        return 200, {"Content-Type": "text/html"}, "<!DOCTYPE html>" + "".join(links)

    return answer
