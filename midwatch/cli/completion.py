"""`completion`. Typer writes the script, and answers when the shell runs it."""

from enum import StrEnum
from typing import Annotated

import typer

from midwatch.cli.framework import Invocation, command

VARIABLE = "_MIDWATCH_COMPLETE"  # Set when a shell asks for completions.

app = typer.Typer()


class Shell(StrEnum):
    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"
    POWERSHELL = "powershell"


@command(
    app,
    example='eval "$(midwatch completion bash)"    # in ~/.bashrc; likewise for zsh\n'
    "midwatch completion fish > ~/.config/fish/completions/midwatch.fish",
)
def completion(cli: Invocation, shell: Annotated[Shell, typer.Argument(help="Its name.")]) -> None:
    """Print the script with which a shell completes commands and options."""
    from typer.completion import get_completion_script  # type: ignore[attr-defined]

    script = get_completion_script(prog_name="midwatch", complete_var=VARIABLE, shell=shell)
    cli.show({"shell": shell, "script": script}, lambda _: script.split("\n"))


def enable() -> None:
    """Set up completion. Typer's `add_completion` would do so, but slows every start."""
    from typer.completion import completion_init  # type: ignore[attr-defined]

    completion_init()
