"""The scripts and hooks through which a program asks the gatekeeper before it runs."""

import os
from contextlib import suppress
from fnmatch import filter as named_like

from midwatch.sandbox_image import layout
from midwatch.sandbox_image.agent import commands
from midwatch.sandbox_image.protocol import Start

ADDRESS = ("127.0.0.1", 1)

# The question leaves through descriptor 1, so the gatekeeper is given a copy to look at.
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
_STANDIN = f"""\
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
    """Put them in place, and return the environment that makes the job find them."""
    folders = environment["PATH"].split(":")
    known = [*commands.DOWNLOADERS] if "pipe_to_shell" in start.gates else []
    if "install" in start.gates:
        known += commands.INSTALLERS
        _append(f"{os.path.dirname(os.__file__)}/sitecustomize.py", _PIP_HOOK)
    # A stand-in for what is not installed would mislead a script that looks for it.
    names = {name for name in known if any(os.path.exists(f"{f}/{name}") for f in folders)}
    functions = set()
    for pattern in start.commands:
        typed = _programs(pattern, folders)
        functions |= {word for word in typed if "/" in word or word in _BUILTINS}
        names |= {commands.name(word) for word in typed} - {"", ".", ".."}
    for name in names:
        _append(f"{layout.GATES}/{name}", _STANDIN, 0o755)
    added = {"PATH": f"{layout.GATES}:{environment['PATH']}"}
    if functions:
        # bash looks for neither a path nor a builtin in PATH, but a function comes before both.
        define = 'function {0} {{ __midwatch_ask {0} "$@" && command {0} "$@"; }}\n'.format
        added["BASH_ENV"] = f"{layout.GATES}/.functions"
        _append(added["BASH_ENV"], _ASK + "".join(map(define, functions)))
    return environment | added


def stood_for(command: list[str]) -> list[str]:
    """The command line of a process, or of the program that it stands in for."""
    return command[2:] if " ".join(command).startswith(f"{_SHELL} {layout.GATES}/") else command


def _programs(pattern: str, folders: list[str]) -> set[str]:
    """The programs that a line which matches could begin with."""
    first = pattern.strip().partition(" ")[0]
    found = {first.rstrip("*")} if _PLAIN.issuperset(first.rstrip("*")) else set()
    if not _PLAIN.issuperset(first):
        for folder in folders:
            with suppress(OSError):
                found.update(named_like(os.listdir(folder), first))
    return found


def _append(path: str, text: str, mode: int = 0o644) -> None:
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(text.encode())
