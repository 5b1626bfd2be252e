"""Installs a declaration with uv and npm. It is the only job of a build's sandbox.

/midwatch/plan.json says what to install, /skill holds the declaration's files, and the host keeps
what this leaves in /workspace. It runs as a script, so it imports nothing of Midwatch.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

_PLAN, _GIVEN, _RESULT = Path("/midwatch/plan.json"), Path("/skill"), Path("/workspace")
_FROZEN = _GIVEN / "frozen"  # The versions of an earlier build, if they are to be kept.
_SETTINGS = {
    "NO_COLOR": "1",
    "GIT_TERMINAL_PROMPT": "0",
    "UV_NO_WRAP": "1",
    "UV_PYTHON_DOWNLOADS": "never",
    # The job cannot write bytecode, and the files' times are not kept.
    "UV_COMPILE_BYTECODE": "1",
    "PYC_INVALIDATION_MODE": "UNCHECKED_HASH",
    "NPM_CONFIG_AUDIT": "false",
    "NPM_CONFIG_FUND": "false",
    # By default npm waits over a minute for a registry that is down.
    "NPM_CONFIG_FETCH_RETRY_MINTIMEOUT": "1000",
    "NPM_CONFIG_FETCH_RETRY_MAXTIMEOUT": "5000",
}

Packages = list[dict[str, str]]


def main() -> None:
    plan = json.loads(_PLAN.read_text())
    os.environ.update(_SETTINGS)
    _configure(plan)
    packages: Packages = []
    for name, part in plan["parts"].items():
        packages += _python(part, plan["index"]) if name == "python" else _node(name, part)
    (_RESULT / "packages.json").write_text(json.dumps(packages))


def _configure(plan: dict[str, Any]) -> None:
    npm, netrc = [f"registry={plan['registry']}"] if plan["registry"] else [], []
    for authority in plan["login_hosts"]:
        placeholder, host = os.environ[plan["login"]], authority.partition(":")[0]
        npm.append(f"//{authority}/:_authToken={placeholder}")
        netrc.append(f"machine {host} login {plan['user']} password {placeholder}")
    (Path.home() / ".npmrc").write_text("\n".join([*npm, ""]))
    (Path.home() / ".netrc").write_text("\n".join([*netrc, ""]))


def _python(part: dict[str, Any], index: str | None) -> Packages:
    venv, work = _RESULT / "python", Path.home() / "declaration"
    shutil.copytree(_GIVEN / "python", work)
    file = work / part["file"]
    os.chdir(file.parent)
    os.environ["VIRTUAL_ENV"] = str(venv)
    if index and not part["own_index"]:
        os.environ["UV_DEFAULT_INDEX"] = index
    options = ["--quiet", "--no-project", "--relocatable", "--system-site-packages"]
    _run("uv", "venv", *options, "--python", shutil.which("python3") or sys.executable, str(venv))

    script = part["kind"] == "script"
    which = ["--frozen", *(["--script", file.name] if script else ["--no-default-groups"])]
    if not part["lock"]:
        frozen = _FROZEN / "constraints.txt"
        _run("uv", "pip", "install", "-r", file.name, *["-c", str(frozen)] * frozen.exists())
    elif index and not part["extra_index"]:
        # The lock has the addresses of its author's index. Its hashes hold for this one too.
        own = [] if script else ["--no-emit-project"]
        _run("uv", "export", "--quiet", *which, *own, "-o", ".locked.txt")
        _run("uv", "pip", "install", "--no-deps", "-r", ".locked.txt")
    else:
        _run("uv", "sync", "--active", *which, *([] if script else ["--no-install-project"]))
    # Python loads this at every start, and uv does not compile it.
    hooks = map(str, venv.glob("lib/*/site-packages/_virtualenv.py"))
    compiler = ["-m", "compileall", "-qf", "--invalidation-mode=unchecked-hash"]
    for hook in hooks:
        subprocess.call([venv / "bin/python", *compiler, hook])
    listed = subprocess.check_output(["uv", "pip", "list", "--quiet", "--format", "json"])
    return [
        {"ecosystem": "python", "name": each["name"], "version": each["version"]}
        for each in json.loads(listed)
    ]


def _node(name: str, part: dict[str, Any]) -> Packages:
    folder = _RESULT / name
    for source in filter(Path.exists, (_GIVEN / name, _FROZEN / name)):
        shutil.copytree(source, folder, dirs_exist_ok=True)
    os.chdir(folder)
    lock = Path("package-lock.json")
    if lock.exists():
        _run("npm", "ci")
    elif part["kind"] == "list":
        Path("package.json").write_text("{}")
        _run("npm", "install", "--", *json.loads(Path(part["file"]).read_text()))
    else:
        _run("npm", "install")
    Path(".npmrc").unlink(missing_ok=True)
    installed = Path("node_modules/.package-lock.json")
    found = json.loads(installed.read_text())["packages"] if installed.exists() else {}
    return [
        {
            "ecosystem": "node",
            "name": path.rpartition("node_modules/")[2],
            "version": each.get("version", ""),
        }
        for path, each in found.items()
    ]


def _run(*argv: str) -> None:
    if not shutil.which(argv[0]):
        sys.exit(
            f"midwatch: the image has no {argv[0]}; the operator can add it, or run "
            "`midwatch image update`"
        )
    if "--quiet" not in argv:
        print("$", *argv, flush=True)
    if code := subprocess.call(argv, stderr=subprocess.STDOUT):
        sys.exit(code)


if __name__ == "__main__":
    main()
