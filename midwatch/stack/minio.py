"""The embedded S3 server."""

from pathlib import Path

from midwatch.settings import Settings
from midwatch.stack import layout
from midwatch.stack.part import Part, answers
from midwatch.stack.programs import MINIO


def minio_of(settings: Settings) -> Part:
    where = layout.read(settings.home)
    login = settings.s3_access_key, settings.s3_secret_key.get_secret_value()
    return minio_part(where.data("s3"), where.log("s3"), settings.s3_url, *login)


def minio_part(data: Path, log: Path, url: str, access_key: str, secret_key: str) -> Part:
    data.mkdir(mode=0o700, parents=True, exist_ok=True)
    address = url.removeprefix("http://")
    # Without --certs-dir it makes ~/.minio, and serves TLS if it finds a certificate there.
    options = ["--quiet", "--address", address, "--certs-dir", str(data / ".minio.sys" / "certs")]
    return Part(
        "s3",
        [MINIO.path(), "server", *options, data],
        log,
        ready=lambda: answers(f"{url}/minio/health/cluster"),
        alive_url=f"{url}/minio/health/live",
        env={
            "MINIO_ROOT_USER": access_key,
            "MINIO_ROOT_PASSWORD": secret_key,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        },
    )
