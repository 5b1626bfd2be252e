"""Decides which command lines a gate applies to. These are pure functions."""

import re
from fnmatch import fnmatchcase

DOWNLOADERS = ("curl", "wget")
# The subcommands with which each program installs. pip is caught inside Python, however it is run.
INSTALLERS = {
    "apt": {"install", "upgrade"},
    "apt-get": {"install", "upgrade"},
    "cargo": {"install", "add"},
    "conda": {"install", "create"},
    "gem": {"install"},
    "npm": {"install", "i", "add", "ci", "update", "up", "install-test", "it"},
    "pipx": {"install", "run"},
    "pnpm": {"install", "i", "add", "dlx"},
    "uv": {"install", "add", "sync"},
    "yarn": {"install", "add", "dlx"},
}
_NOT_INSTALLING = {"run", "run-script", "test", "exec", "help", "view", "show", "search", "list"}
_SHELL = re.compile(r"(a|ba|da|k|z)?sh")
_INTERPRETER = re.compile(r"python[\d.]*|node(js)?|perl|ruby")
_LAUNCHERS = {"env", "exec", "nice", "nohup", "sudo", "time"}
_STDIN = {"-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"}
_SUBSTITUTED = re.compile(
    r"""(?:\b(?:(?:a|ba|da|k|z)?sh(?:\ +-\w+)*\ +-\w*c|eval)\ +"?(?:\$\(|`)
        |(?:\bsource|(?<![^\s;&|])\.)\ +<\()
        \s*(?:curl|wget)\b([^)`\n]*)""",
    re.VERBOSE,
)


def name(program: str) -> str:
    return program.rpartition("/")[2]


def command_line(argv: list[str]) -> str:
    return " ".join([name(argv[0]), *argv[1:]])


def matching(argv: list[str], patterns: list[str]) -> list[str]:
    """A pattern may name the program as it was typed, or without its folder."""
    spellings = (" ".join(argv), command_line(argv))
    return [p for p in patterns if any(fnmatchcase(spelling, p) for spelling in spellings)]


def installs(argv: list[str]) -> bool:
    program = name(argv[0])
    verbs = {"install"} if re.fullmatch(r"pip[\d.]*", program) else INSTALLERS.get(program, set())
    verb = next((arg for arg in argv[1:] if arg in verbs or arg in _NOT_INSTALLING), None)
    return verb in verbs and not {"-h", "--help"} & set(argv)


def is_launcher(argv: list[str]) -> bool:
    return not argv or name(argv[0]) in _LAUNCHERS


def runs_descriptor(argv: list[str], descriptor: int) -> bool:
    """Whether this is an interpreter that reads its program, not data, from `descriptor`."""
    shell = bool(argv and _SHELL.fullmatch(name(argv[0])))
    if not shell and not (argv and _INTERPRETER.fullmatch(name(argv[0]))):
        return False
    args = iter(argv[1:])
    for arg in args:
        if arg in _STDIN or not arg.startswith(("-", "+")):
            return arg == f"/dev/fd/{descriptor}" or (arg in _STDIN and descriptor == 0)
        letters = set("" if arg.startswith("--") else arg)
        if letters & set("cn" if shell else "cemp") or arg in ("--eval", "--print"):
            return False
        if shell and "s" in letters:
            break
        if shell and "o" in letters:
            next(args, None)
    return descriptor == 0


def runs_substituted(script: str, argv: list[str]) -> bool:
    """Whether the script runs this download's output, as in `sh -c "$(curl ...)"`."""
    addresses = [arg for arg in argv[1:] if "/" in arg or "." in arg]
    return any(a in args for args in _SUBSTITUTED.findall(script) for a in addresses)
