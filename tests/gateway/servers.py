"""A package index, a git server and a WebSocket server, for an upstream."""

import io
import os
import re
import subprocess
import threading
import zipfile
from contextlib import contextmanager
from email.parser import BytesParser
from functools import cache
from importlib import metadata

from websockets.sync.server import serve


@cache
def _wheel(project):
    """A package that is installed here, packed up again without its compiled parts."""
    installed, packed = metadata.distribution(project), io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as wheel:
        for file in installed.files:
            if file.suffix not in (".pyc", ".so") and file.parts[0] != "..":
                wheel.writestr(str(file), file.read_binary())
    return f"{project.replace('-', '_')}-{installed.version}-py3-none-any.whl", packed.getvalue()


def package_index(files_url):
    """Like a public index, it keeps its files on a second host."""

    def answer(request):
        kind, project = re.match(r"/(simple|files)/([\w.-]+)/", request.target).groups()
        name, content = _wheel(project)
        if kind == "files":
            return content
        link = f'<!DOCTYPE html><a href="{files_url}/files/{project}/{name}">{name}</a>'
        return 200, {"Content-Type": "text/html"}, link

    return answer


def git_server(folder, authorization):
    """Git's own smart HTTP, for the repositories in a folder."""

    def answer(request):
        if request.headers["Authorization"] != authorization:
            return 401, {"WWW-Authenticate": 'Basic realm="git"'}, ""
        path, _, query = request.target.partition("?")
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
            "REMOTE_USER": "job",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": request.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": request.headers.get("Content-Encoding", ""),
        }
        done = subprocess.run(
            ["git", "http-backend"], input=request.body, env=variables, capture_output=True
        )
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        headers = dict(BytesParser().parsebytes(head))
        return int(headers.pop("Status", "200")[:3]), headers, body

    return answer


@contextmanager
def echoing_websocket(host):
    """Gives the Authorization header of each handshake."""
    keys = []

    def echo(peer):
        keys.append(peer.request.headers.get("Authorization"))
        peer.send("hello")
        for message in peer:
            peer.send(message)

    host.sockets[443].listen()
    with serve(echo, sock=host.sockets[443], ssl=host.tls) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield keys
