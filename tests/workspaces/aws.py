"""Servers on loopback that answer as Amazon documents for S3's regions and for IAM roles."""

import json
import re
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class S3:
    """One bucket, `midwatch`, which takes only requests that are signed for its region."""

    def __init__(self, region, *, tells_location=True, conditions="honoured"):
        self.region, self.tells_location, self.conditions = region, tells_location, conditions
        self.objects, self.hosts = {}, []

    def __call__(self, method, target, headers, body):
        url = urlsplit(target)
        name = url.path.removeprefix("/midwatch").strip("/")
        signed = re.search(
            r"/([\w-]+)/s3/aws4", unquote(url.query) + headers.get("Authorization", "")
        )
        self.hosts.append(headers["Host"])
        if signed is None or (url.query == "location=" and not self.tells_location):
            return 403, {}, _error("AccessDenied")
        if url.query == "location=":
            return 200, {}, f"<LocationConstraint>{self.region}</LocationConstraint>".encode()
        if signed[1] != self.region:
            return 301, {"x-amz-bucket-region": self.region}, _error("PermanentRedirect")
        if "If-None-Match" in headers and self.conditions == "refused":
            return 501, {}, _error("NotImplemented")
        if "If-None-Match" in headers and self.conditions == "honoured" and name in self.objects:
            return 412, {}, _error("PreconditionFailed")
        if method == "PUT":
            self.objects[name] = body
        if name and name not in self.objects:
            return 404, {}, _error("NoSuchKey")
        return 200, {}, self.objects.get(name, b"")


class Roles:
    """EC2's metadata service (IMDSv2), a container's credentials endpoint, and STS."""

    TOKEN = "identity-token"

    def __init__(self, credentials):
        self.credentials, self.lifetime, self.issued = credentials, timedelta(hours=1), 0

    def __call__(self, method, target, headers, _body):
        url, roles = urlsplit(target), "/latest/meta-data/iam/security-credentials/"
        session = headers.get("X-aws-ec2-metadata-token") == self.TOKEN
        if (method, url.path) == ("PUT", "/latest/api/token"):
            return 200, {}, self.TOKEN.encode()
        if session and url.path == roles:
            return 200, {}, b"backups"
        if (session and url.path == f"{roles}backups") or headers["Authorization"] == self.TOKEN:
            return 200, {}, json.dumps(self._issue("Token")).encode()
        if parse_qs(url.query).get("WebIdentityToken") == [self.TOKEN]:
            xml = "".join(f"<{k}>{v}</{k}>" for k, v in self._issue("SessionToken").items())
            for tag in ("Credentials", "AssumeRoleWithWebIdentityResult", "Response"):
                xml = f"<{tag}>{xml}</{tag}>"
            return 200, {}, xml.encode()
        return 401, {}, b""

    def _issue(self, token_field):
        self.issued += 1
        return {
            "AccessKeyId": self.credentials.access_key,
            "SecretAccessKey": self.credentials.secret_key,
            token_field: self.credentials.session_token,
            "Expiration": f"{datetime.now(UTC) + self.lifetime:%Y-%m-%dT%H:%M:%SZ}",
        }


def _error(code):
    return f"<Error><Code>{code}</Code></Error>".encode()


@contextmanager
def listening(respond):
    """Gives the port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = respond(self.command, self.path, self.headers, sent)
            self.send_response(status)
            for name, value in (headers | {"Content-Type": "application/xml"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_PUT = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
