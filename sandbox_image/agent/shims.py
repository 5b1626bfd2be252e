"""Shims: the scripts and hooks that ask the command gate before a program runs."""

import os
from contextlib import suppress
from fnmatch import filter as glob_filter

from midwatch.sandbox_image import layout
from midwatch.sandbox_image.agent import commands
from midwatch.sandbox_image.protocol import Start

ADDRESS = ("127.0.0.1", 1)

# printf redirects descriptor 1 to send the request, so the gate inspects a duplicate of it.
_ASK = f"""\
__midwatch_ask() {{
    local __gate __refusal __output=1
    exec {{__gate}}<>/dev/tcp/{ADDRESS[0]}/{ADDRESS[1]} || return 126
    [[ ! -p /dev/stdout ]] || exec {{__output}}>&1
    builtin printf '%s\\0' "$#" "$BASHPID" "$__output" command "$@" >&"$__gate"
    IFS= builtin read -r -u "$__gate" __refusal || __refusal='The gate did not answer.'
    exec {{__gate}}>&-
    [[ $__output == 1 ]] || exec {{__output}}>&-
    [[ -z $__refusal ]] || {{ builtin echo "midwatch: $__refusal" >&2; return 126; }}
}}
"""
_SHELL = "/bin/bash -p"  # It reads no start-up file, and takes no function from its environment.
_SHIM = f"""\
#!{_SHELL}
{_ASK}
__midwatch_ask "${{0##*/}}" "$@" || exit
set -f; IFS=:
for __folder in $PATH; do
    __real=$__folder/${{0##*/}}
    [[ -f $__real && -x $__real && ! $__real -ef $0 ]] && exec "$__real" "$@"
done
echo "${{0##*/}}: command not found" >&2
exit 127
"""
# Python runs this at each start, in a virtual environment too.
_PIP_HOOK = f"""
def __midwatch_gate():
    import os, sys
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    program = words[-1].removeprefix("-m").rpartition("/")[2] if words else ""
    if program.rstrip("0123456789.") == "pip":
        import socket
        question = [str(len(sys.argv)), str(os.getpid()), "1", "pip", "pip", *sys.argv[1:], ""]
        with socket.create_connection({ADDRESS!r}) as gate:
            gate.sendall(os.fsencode("\\0".join(question)))
            refusal = gate.makefile().readline() or "The gate did not answer."
        if refusal.strip():
            print("midwatch:", refusal.strip(), file=sys.stderr, flush=True)
            os._exit(126)
__midwatch_gate()
"""
_BUILTINS = {"cd", "echo", "kill", "printf"}
_PLAIN = set("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+./")


def install(start: Start, environment: dict[str, str]) -> dict[str, str]:
    """Install the shims, and return the environment in which the job finds them."""
    folders = environment["PATH"].split(":")
    known = [*commands.DOWNLOADERS] if "pipe_to_shell" in start.gates else []
    if "install" in start.gates:
        known += commands.INSTALLERS
        _append(f"{os.path.dirname(os.__file__)}/sitecustomize.py", _PIP_HOOK)
    # A shim for a program that is not installed would mislead a script that checks for it.
    names = {name for name in known if any(os.path.exists(f"{f}/{name}") for f in folders)}
    functions = set()
    for pattern in start.commands:
        typed = _programs(pattern, folders)
        functions |= {program for program in typed if "/" in program or program in _BUILTINS}
        names |= {commands.name(program) for program in typed} - {"", ".", ".."}
    for name in names:
        _append(f"{layout.GATES}/{name}", _SHIM, 0o755)
    added = {"PATH": f"{layout.GATES}:{environment['PATH']}"}
    if functions:
        # bash does not search PATH for a path or a builtin, but a function overrides both.
        define = 'function {0} {{ __midwatch_ask {0} "$@" && command {0} "$@"; }}\n'.format
        added["BASH_ENV"] = f"{layout.GATES}/.functions"
        _append(added["BASH_ENV"], _ASK + "".join(map(define, functions)))
    return environment | added


def real_command(command: list[str]) -> list[str]:
    """A process's command line. For a shim, that of the program which it will run."""
    return command[2:] if " ".join(command).startswith(f"{_SHELL} {layout.GATES}/") else command


def _programs(pattern: str, folders: list[str]) -> set[str]:
    """The programs that a command line matching `pattern` could start with."""
    first = pattern.strip().partition(" ")[0]
    found = {first.rstrip("*")} if _PLAIN.issuperset(first.rstrip("*")) else set()
    if not _PLAIN.issuperset(first):
        for folder in folders:
            with suppress(OSError):
                found.update(glob_filter(os.listdir(folder), first))
    return found


def _append(path: str, text: str, mode: int = 0o644) -> None:
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(text.encode())
