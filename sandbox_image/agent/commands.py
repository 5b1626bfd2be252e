"""Which command lines a gate is about. Nothing here looks at the system."""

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


def line(argv: list[str]) -> str:
    return " ".join([name(argv[0]), *argv[1:]])


def matching(argv: list[str], patterns: list[str]) -> list[str]:
    """A pattern may name the program as it was typed, or without its folder."""
    spellings = (" ".join(argv), line(argv))
    return [p for p in patterns if any(fnmatchcase(spelling, p) for spelling in spellings)]


def installs(argv: list[str]) -> bool:
    program = name(argv[0])
    verbs = {"install"} if re.fullmatch(r"pip[\d.]*", program) else INSTALLERS.get(program, set())
    verb = next((word for word in argv[1:] if word in verbs or word in _NOT_INSTALLING), None)
    return verb in verbs and not {"-h", "--help"} & set(argv)


def is_launcher(argv: list[str]) -> bool:
    return not argv or name(argv[0]) in _LAUNCHERS


def runs_descriptor(argv: list[str], descriptor: int) -> bool:
    """Whether this is an interpreter that takes its program, not just data, from there."""
    shell = bool(argv and _SHELL.fullmatch(name(argv[0])))
    if not shell and not (argv and _INTERPRETER.fullmatch(name(argv[0]))):
        return False
    words = iter(argv[1:])
    for word in words:
        if word in _STDIN or not word.startswith(("-", "+")):
            return word == f"/dev/fd/{descriptor}" or (word in _STDIN and descriptor == 0)
        letters = set("" if word.startswith("--") else word)
        if letters & set("cn" if shell else "cemp") or word in ("--eval", "--print"):
            return False
        if shell and "s" in letters:
            break
        if shell and "o" in letters:
            next(words, None)
    return descriptor == 0


def runs_substituted(script: str, argv: list[str]) -> bool:
    """Whether the script has this very download as `sh -c "$(curl ...)"` or the like."""
    addresses = [word for word in argv[1:] if "/" in word or "." in word]
    return any(a in words for words in _SUBSTITUTED.findall(script) for a in addresses)
