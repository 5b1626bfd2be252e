"""The S3 bucket, through the few plain calls that every S3 service has."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import urlsplit

import certifi
import urllib3
from minio import Minio
from minio.error import MinioException, S3Error

from midwatch.model.errors import Damaged, Invalid, NotFound, Unavailable
from midwatch.settings import Settings

_URL_LIFETIME = timedelta(minutes=15)


@dataclass(frozen=True, slots=True)
class Stored:
    name: str
    size: int


class Bucket:
    def __init__(self, settings: Settings) -> None:
        url = urlsplit(settings.s3_url)
        if url.scheme not in ("http", "https") or not url.netloc or url.path.strip("/"):
            raise Invalid(
                "MIDWATCH_S3_URL must look like https://HOST or http://HOST:PORT; fix it."
            )
        self._name = settings.s3_bucket
        self._url = settings.s3_url
        self._http = urllib3.PoolManager(
            maxsize=32,
            timeout=urllib3.Timeout(connect=5, read=60),
            retries=urllib3.Retry(3, backoff_factor=0.2, status_forcelist=(500, 502, 503, 504)),
            ca_certs=str(settings.s3_ca_file or os.environ.get("SSL_CERT_FILE") or certifi.where()),
        )
        self._s3 = Minio(
            url.netloc,
            access_key=settings.s3_access_key or None,
            secret_key=settings.s3_secret_key.get_secret_value(),
            secure=url.scheme == "https",
            region=settings.s3_region,
            http_client=self._http,
        )

    def ensure(self) -> None:
        with self._translating_errors():
            if self._s3.bucket_exists(self._name):
                return
            try:
                self._s3.make_bucket(self._name)
            except S3Error as error:
                if error.code != "BucketAlreadyOwnedByYou":
                    raise

    def put(self, name: str, data: bytes) -> None:
        self._send("PUT", name, {}, data)

    def put_new(self, name: str, data: bytes) -> None:
        """Write an object unless it exists. Of two writers at once, the first wins."""
        self._send("PUT", name, {"If-None-Match": "*"}, data, tolerated=(409, 412))

    def get(self, name: str) -> bytes:
        return self._send("GET", name, {})

    def get_range(self, name: str, offset: int, length: int) -> bytes:
        headers = {"Range": f"bytes={offset}-{offset + length - 1}"}
        data = self._send("GET", name, headers, tolerated=(416,))
        if len(data) != length:
            raise Damaged(f"The stored object {name} is cut off; restore it from a backup.")
        return data

    def list(self, prefix: str = "") -> Iterator[Stored]:
        """Every object whose name has this prefix, sorted by name."""
        with self._translating_errors():
            for found in self._s3.list_objects(self._name, prefix, recursive=True):
                yield Stored(found.object_name or "", found.size or 0)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            self._send("DELETE", name, {}, tolerated=(404,))

    def close(self) -> None:
        self._http.clear()

    def _send(
        self,
        method: str,
        name: str,
        headers: dict[str, str],
        body: bytes | None = None,
        tolerated: tuple[int, ...] = (),
    ) -> bytes:
        # minio's own PUT takes no condition, and hashes bodies that are authenticated already.
        with self._translating_errors():
            url = self._s3.get_presigned_url(method, self._name, name, _URL_LIFETIME)
            reply = self._http.request(method, url, headers=headers, body=body, redirect=False)
        if reply.status in tolerated:
            return b""
        if reply.status < 300:
            return reply.data
        code = reply.data.partition(b"<Code>")[2].partition(b"</Code>")[0].decode(errors="replace")
        if reply.status == 404 and code != "NoSuchBucket":
            raise NotFound(f"The stored object {name} is missing; restore it from a backup.")
        raise self._unavailable(code or f"HTTP {reply.status}")

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except S3Error as error:
            raise self._unavailable(str(error.code)) from None
        except (MinioException, urllib3.exceptions.HTTPError) as error:
            # The error's own text quotes the signed URL, which must reach no log.
            raise self._unavailable(type(getattr(error, "reason", error)).__name__) from None

    def _unavailable(self, cause: str) -> Unavailable:
        return Unavailable(
            f"The file store at {self._url} failed ({cause}); "
            "run `midwatch doctor` to find the cause."
        )
