"""What the tests in a real sandbox share: unmodified clients, and servers that check keys."""

import hashlib
import json
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from minio import Minio

from midwatch.stack.programs import cache_folder

UNPACK = "mkdir /tmp/lib; tar xzf clients.tar.gz -C /tmp/lib; export PYTHONPATH=/tmp/lib"
EXAMPLES = Path(__file__).parents[2] / "examples"


def packed(python, *requirements):
    """An archive of these packages for that version of Python, fetched once."""
    name = hashlib.sha256(repr((python, requirements)).encode()).hexdigest()[:16]
    archive = cache_folder() / "tests" / "clients" / f"{name}.tar.gz"
    if not archive.exists():
        archive.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
            target = Path(scratch, "lib")
            wheels = ["--only-binary=:all:", f"--python-version={python}", "--no-compile"]
            pip = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={target}"]
            subprocess.run([*pip, *wheels, *requirements], check=True)
            # The descriptions of 400 other AWS services would take most of the time to unpack.
            for service in target.glob("botocore/data/*/"):
                if service.name != "s3":
                    shutil.rmtree(service)
            Path(shutil.make_archive(str(target), "gztar", target)).rename(archive)
    return archive


def new_bucket(minio, host):
    """A bucket on the real MinIO behind that host's name, and a client that goes there directly."""
    address, name = urlsplit(minio.s3_url), f"test-{secrets.token_hex(6)}"
    host.forward(address.port)
    client = Minio(
        address.netloc, access_key=minio.s3_access_key, secret_key=minio.s3_secret_key, secure=False
    )
    client.make_bucket(name)
    return client, name


def stored(client, bucket, name):
    with client.get_object(bucket, name) as content:
        return content.read()


def as_http(content, status=200):
    """A JSON document or a list of events, as an upstream of the tests answers."""
    if isinstance(content, list):
        return status, {"Content-Type": "text/event-stream"}, iter(content)
    return status, {"Content-Type": "application/json"}, json.dumps(content)


def apply_example(midwatch, name, task, replacements):
    """Apply and approve an example as it is, but for the addresses in its task file."""
    folder = shutil.copytree(EXAMPLES / name, midwatch.folder / name)
    text = (folder / "midwatch.yaml").read_text()
    for theirs, ours in replacements.items():
        assert theirs in text
        text = text.replace(theirs, ours)
    (folder / "midwatch.yaml").write_text(text)
    [applied] = midwatch("apply", json=True, cwd=folder)
    midwatch("approve", task, "--digest", applied["digest"])
    return folder
