"""Starting the stack at boot.

There are two units, so that only the dockerd supervisor runs as root, and boot needs no password.
"""

import os
import pwd
import subprocess
from collections.abc import Iterable
from pathlib import Path

from midwatch.model.errors import Unavailable
from midwatch.settings import Settings, load_settings
from midwatch.stack import layout, lifecycle, state, system
from midwatch.stack.dockerd import short_name
from midwatch.stack.part import MIDWATCH, START_SECONDS
from midwatch.stack.progress import say, wait_until

_FOLDER = Path("/etc/systemd/system")
# The variables that locate the home and the programs. Other settings belong in config.toml.
_UNIT_ENV = ("MIDWATCH_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "PATH", "MIDWATCH_CONDA_CHANNEL")

# dockerd uses the system's containerd only if that one's socket exists when it starts.
_DOCKERD_UNIT = """\
[Unit]
Description=Midwatch's dockerd
RequiresMountsFor={folder}
After=containerd.service
PartOf={stack}

[Service]
Type=forking
ExecStart={command}
Restart=on-failure
Delegate=yes
KillMode=process
TasksMax=infinity
"""
_STACK_UNIT = """\
[Unit]
Description=Midwatch
RequiresMountsFor={home}
Wants=network-online.target {dockerd_unit}
After=network-online.target time-sync.target {dockerd_unit}
StartLimitIntervalSec=0

[Service]
User={user}
Environment={environment}
WorkingDirectory=~
ExecStart={command}
Restart=on-failure
RestartSec=5
KillMode=mixed
OOMPolicy=continue
TimeoutStopSec=180

[Install]
WantedBy=multi-user.target
"""


def unit_name(home: Path, part: str = "") -> str:
    name = short_name(home) if os.environ.get("MIDWATCH_HOME") else "midwatch"
    return f"{name}{part}.service"


def units(settings: Settings) -> dict[str, str]:
    """The text of each unit, by its name."""
    stack, dockerd_unit, found = unit_name(settings.home), "", {}
    if not layout.is_chosen(settings, "docker_host"):
        dockerd, dockerd_unit = layout.dockerd_of(settings), unit_name(settings.home, "-docker")
        found[dockerd_unit] = _DOCKERD_UNIT.format(
            folder=_quote([str(dockerd.folder)]),
            stack=stack,
            command=_command(dockerd.supervisor_command),
        )
    env = {name: os.environ[name] for name in _UNIT_ENV if os.environ.get(name)}
    if "MIDWATCH_HOME" in env:
        env["MIDWATCH_HOME"] = str(settings.home)  # It may have been given as a relative path.
    found[stack] = _STACK_UNIT.format(
        home=_quote([str(settings.home)]),
        dockerd_unit=dockerd_unit,
        user=pwd.getpwuid(os.geteuid()).pw_name,
        environment=_quote(f"{name}={value}" for name, value in env.items()),
        command=_command([*MIDWATCH, "up"]),
    )
    return found


def uncarried_variables() -> list[str]:
    ours = (name for name in os.environ if name.startswith("MIDWATCH_"))
    return sorted(set(ours) - {*_UNIT_ENV, "MIDWATCH_URL", "MIDWATCH_API_KEY"})


def install() -> None:
    """Write and enable the units, and wait until the stack serves under them."""
    if not Path("/run/systemd/system").is_dir():
        raise Unavailable(
            "This system does not run systemd; have its own init run `midwatch up` at boot."
        )
    # Start it by hand first, so that downloads, password prompts and errors happen at the terminal.
    home = Path(lifecycle.up_detached()["home"])
    for name, text in units(load_settings()).items():
        system.write_as_root(_FOLDER / name, text)
    say("Handing the stack to systemd, which restarts it.")
    lifecycle.down()
    unit = unit_name(home)
    _as_root("systemctl", "daemon-reload")
    _as_root("systemctl", "enable", "--quiet", unit)
    _as_root("systemctl", "restart", unit)
    if not wait_until(lambda: state.current(home), START_SECONDS):
        raise Unavailable(f"{unit} did not start; `journalctl -u {unit}` says why.")


def remove(home: Path) -> list[Path]:
    paths = [_FOLDER / unit_name(home, part) for part in ("", "-docker")]
    if present := [path for path in paths if path.exists()]:
        _as_root("systemctl", "disable", "--quiet", "--now", *(path.name for path in present))
        _as_root("rm", "--", *map(str, present))
        _as_root("systemctl", "daemon-reload")
    return present


def _as_root(*argv: str) -> None:
    if subprocess.run(system.as_root(argv), check=False).returncode:
        raise Unavailable(f"`{' '.join(argv)}` failed; fix the error above and try again.")


def _quote(values: Iterable[str]) -> str:
    """Quote as systemd.syntax(7) says, so that a space or a % in a path is taken literally."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "%": "%%"})
    return " ".join(f'"{value.translate(escapes)}"' for value in values)


def _command(argv: list[str]) -> str:
    return _quote([argv[0], *(value.replace("$", "$$") for value in argv[1:])])
