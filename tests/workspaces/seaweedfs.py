"""A second S3 server, so that nothing comes to rely on what only MinIO does."""

import json
import secrets

from midwatch.stack.part import Part, answers
from midwatch.stack.ports import LOOPBACK, free_port
from midwatch.stack.programs import Program
from tests.support.services import running


def seaweedfs(folder):
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    access, secret = secrets.token_hex(10), secrets.token_hex(20)
    login = {"accessKey": access, "secretKey": secret}
    identity = {"name": "test", "credentials": [login], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = ports | {
        "dir": folder,
        "ip": LOOPBACK,
        "ip.bind": LOOPBACK,
        "master.telemetry": "false",
        "master.raftHashicorp": "true",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 500,
        "filer.localSocket": folder / "filer",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.localSocket": folder / "s3",
        "s3.port.iceberg": 0,
    }
    url = f"http://{LOOPBACK}:{ports['s3.port']}"
    argv = [Program("weed", "seaweedfs", "4.18").path(), "server"]
    argv += [f"-{name}={value}" for name, value in options.items()]
    part = Part(
        "seaweedfs", argv, folder / "log", lambda: answers(f"{url}/healthz"), stop_seconds=0
    )
    return running(part, s3_url=url, s3_access_key=access, s3_secret_key=secret)
