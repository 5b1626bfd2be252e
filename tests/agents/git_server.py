"""A repository behind git's own HTTP back end, which takes only one password."""

import base64
import os
import subprocess


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, "-C", folder, *arguments], text=True).strip()


def serve(host, folder, password):
    """Serves the bare repositories in `folder`."""

    def answer(request):
        login = base64.b64decode((request.headers["Authorization"] or "")[6:]).decode()
        if login.partition(":")[2] != password:
            return 401, {"WWW-Authenticate": 'Basic realm="git"'}, ""
        path, _, query = request.target.partition("?")
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "agent",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": request.headers["Content-Type"] or "",
        }
        reply = subprocess.check_output(["git", "http-backend"], input=request.body, env=variables)
        head, _, body = reply.partition(b"\r\n\r\n")
        return 200, dict(line.split(": ", 1) for line in head.decode().split("\r\n")), body

    host.serve(answer)
