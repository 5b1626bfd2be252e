"""The S3 bucket, through the few plain calls that every S3 service has."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from urllib.parse import urlsplit

import certifi
import urllib3
from minio import Minio
from minio.error import MinioException, S3Error

from midwatch.model.errors import Damaged, Invalid, NotFound, Unavailable
from midwatch.settings import Settings
from midwatch.storage.s3_credentials import provider_for

_URL_LIFETIME = timedelta(minutes=15)
_DEFAULT_REGION = "us-east-1"
_WRONG_REGION = {
    "AuthorizationHeaderMalformed",
    "AuthorizationQueryParametersError",
    "InvalidRegion",
    "PermanentRedirect",
}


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
        self._credentials = provider_for(settings)
        self._connect = partial(
            Minio,
            url.netloc,
            secure=url.scheme == "https",
            credentials=self._credentials,
            http_client=self._http,
        )
        try:
            self._client = self._connect(region=settings.s3_region or None)
        except ValueError as error:
            raise Invalid(f"MIDWATCH_S3_URL or _REGION is wrong ({error}); fix it.") from None
        self._region_is_known = bool(settings.s3_region)

    def ensure(self) -> None:
        with self._translating_errors():
            if self._s3().bucket_exists(self._name):
                return
            try:
                self._s3().make_bucket(self._name)
            except S3Error as error:
                if error.code != "BucketAlreadyOwnedByYou":
                    raise

    def put(self, name: str, data: bytes) -> None:
        self._send("PUT", name, {}, data)

    def put_new(self, name: str, data: bytes) -> None:
        """Write an object unless it exists.

        Of two writers at once, the first wins, if the store has conditional writes. Some ignore
        the condition and some refuse it, so this also looks first.
        """
        with suppress(NotFound):
            self.get(name)
            return
        reply = self._request("PUT", name, {"If-None-Match": "*"}, data)
        if reply.status == 501 or _error_code(reply) == "NotImplemented":
            reply = self._request("PUT", name, {}, data)
        self._body_of(reply, name, tolerated=(409, 412))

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
            for found in self._s3().list_objects(self._name, prefix, recursive=True):
                yield Stored(found.object_name or "", found.size or 0)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            self._send("DELETE", name, {}, tolerated=(404,))

    def close(self) -> None:
        self._http.clear()

    def _s3(self) -> Minio:
        """The client for the bucket's region. minio takes that from an AWS URL, or else asks."""
        if not self._region_is_known:
            try:
                self._client.bucket_exists(self._name)
            except S3Error as error:
                if region := error.response.headers.get("x-amz-bucket-region"):
                    self._client = self._connect(region=region)
                elif error.code in ("AccessDenied", "NotImplemented"):  # To GetBucketLocation.
                    self._client = self._connect(region=_DEFAULT_REGION)
                else:
                    raise
            self._region_is_known = True
        return self._client

    def _send(
        self,
        method: str,
        name: str,
        headers: dict[str, str],
        body: bytes | None = None,
        tolerated: tuple[int, ...] = (),
    ) -> bytes:
        return self._body_of(self._request(method, name, headers, body), name, tolerated)

    def _request(
        self, method: str, name: str, headers: dict[str, str], body: bytes | None
    ) -> urllib3.BaseHTTPResponse:
        # minio's own PUT takes no condition, and hashes bodies that are authenticated already.
        with self._translating_errors():
            url = self._s3().get_presigned_url(method, self._name, name, _URL_LIFETIME)
            return self._http.request(method, url, headers=headers, body=body, redirect=False)

    def _body_of(
        self, reply: urllib3.BaseHTTPResponse, name: str, tolerated: tuple[int, ...]
    ) -> bytes:
        if reply.status in tolerated:
            return b""
        if reply.status < 300:
            return reply.data
        code = _error_code(reply)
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
        remedy = "run `midwatch doctor` to find the cause"
        if cause in _WRONG_REGION:
            remedy = "set MIDWATCH_S3_REGION to the bucket's region"
        elif cause == "AccessDenied" and self._credentials is None:
            remedy = "set MIDWATCH_S3_ACCESS_KEY and _SECRET_KEY, or on EC2 _INSTANCE_ROLE=true"
        return Unavailable(f"The file store at {self._url} failed ({cause}); {remedy}.")


def _error_code(reply: urllib3.BaseHTTPResponse) -> str:
    return reply.data.partition(b"<Code>")[2].partition(b"</Code>")[0].decode(errors="replace")
