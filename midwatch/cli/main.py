"""The `midwatch` command."""

import atexit
import gc
import io
import os
import sys
from types import ModuleType
from typing import cast

import typer

from midwatch.cli import (
    audit,
    channels,
    check,
    completion,
    console,
    control,
    dependencies,
    files,
    images,
    model_calls,
    pipelines,
    review,
    runs,
    schedules,
    secrets,
    stack,
    store,
    tasks,
    tenants,
    tries,
    usage,
)
from midwatch.cli.help import Commands, global_options

app = typer.Typer(
    name="midwatch",
    cls=Commands,
    callback=global_options,
    help="Run scheduled background jobs that nobody should trust.",
    epilog="Start with `midwatch demo`. Every command's --help has an example.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Loading Rich would double the time that --help takes.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for module in (
    stack,
    completion,
    check,
    tries,
    tasks,
    review,
    dependencies,
    runs,
    pipelines,
    model_calls,
    control,
    schedules,
    channels,
    files,
    store,
    secrets,
    images,
    tenants,
    usage,
    audit,
    console,
):
    app.add_typer(module.app)


def main() -> None:
    gc.set_threshold(20_000)  # At the default, a short command spends much of its time in GC.
    atexit.register(gc.freeze)  # Skip the final collection: exiting frees the memory anyway.
    # httpx loads a command line of its own, with Rich and Pygments, unless that import fails.
    sys.modules.setdefault("httpx._main", cast(ModuleType, None))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if completion.VARIABLE in os.environ:
        completion.enable()
    app(prog_name="midwatch")
