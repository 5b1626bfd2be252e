"""Says why an installer failed, from its output."""

import re

from midwatch.model.text.escape import visible

_MAX_CAUSE = 500
_ERROR = re.compile(r"^(?: *\u00d7 |error: |npm (?:error|ERR!) |midwatch: )", re.MULTILINE)
_DECORATION = re.compile(r"^\s*(?:[\u00d7\u2500-\u25b6]+|error:|npm (?:error|ERR!)|midwatch:)?")
_NOISE = re.compile(
    r"A complete log|Note that you can|tarball, folder|"
    r"\[std\w+\]|hint: (?:This usually|Build failures usually)|\d*$"
)
_FRAMES = re.compile(r"^( *)Traceback \(most recent call last\):\n(?:\1 +\S.*\n)*", re.MULTILINE)
_COMPILER = re.compile(
    r"(?:gcc|g\+\+|\bcc|c\+\+|clang|\bmake|cmake|cargo|rustc)'?\"?:? (?:command )?"
    r"(?:not found|failed: No such file)|No such file or directory: '[\w-]*(?:cc|\+\+)'"
    r"|Unknown compiler|CMAKE_\w+_COMPILER|gyp ERR!|Python\.h: No such|find Rust compiler"
    r"|Cargo, the Rust package manager|pg_config executable not found|linker `cc` not found"
)
_LOGIN = re.compile(r"\b(?:401 Unauthorized|403 Forbidden|E401|E403|ENEEDAUTH)\b")


def explain(output: str, exit_code: int, refusal: str | None) -> str:
    """A sentence with cause and remedy. `refusal` is the gateway's last, if it made one."""
    cause = _cause(output) or f"the installer exited with {exit_code}"
    if _COMPILER.search(output):
        return (
            f"A package needs a compiler, and the image has none ({cause[:200]}); choose a version "
            "or a package that comes prebuilt, or have the operator build an `image` with "
            "build-essential and python3-dev."
        )
    if refusal:
        return f"Installing failed ({cause}). {refusal}"
    if _LOGIN.search(output):
        return f"Installing failed ({cause}); for a private index, check `dependencies.secret`."
    return f"Installing failed ({cause}); correct `dependencies`, and apply the task again."


def _cause(output: str) -> str:
    output = _FRAMES.sub("", output)
    first = _ERROR.search(output)
    lines = output[first.start() :].splitlines() if first else output.splitlines()[-3:]
    bare = (_DECORATION.sub("", line).strip() for line in lines)
    text = " ".join(" ".join(line for line in bare if not _NOISE.match(line)).split()).rstrip(".")
    half = _MAX_CAUSE // 2  # The start names the package, and the end has its own error.
    return visible(text if len(text) <= _MAX_CAUSE else f"{text[:half]} ... {text[-half:]}")
