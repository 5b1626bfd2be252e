"""Commands: workspaces and their files."""

import base64
import codecs
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from midwatch.cli.framework import Invocation, RunId, command, group, local_time, say, table
from midwatch.cli.run_text import file_counts
from midwatch.model.errors import Damaged
from midwatch.model.text.escape import visible
from midwatch.model.units import pluralize, rounded_size

if TYPE_CHECKING:
    from midwatch.model.files.types import FileInfo, Progress, Pruned, Pulled, Pushed, VersionInfo

app = typer.Typer()
files = group(app, "files", "Workspaces and their versions.", example="midwatch files push ./data")

_WORKSPACE_OPTION = typer.Option("-w", "--workspace", metavar="NAME", help="The workspace.")
_Workspace = Annotated[str, _WORKSPACE_OPTION]
_Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder on this machine.")]
_Path = Annotated[str, typer.Argument(metavar="[PATH]", help="A file or folder in the workspace.")]
_Version = Annotated[int | None, typer.Option(metavar="N", min=1, help="Default: the newest.")]
_Run = Annotated[str | None, typer.Option(metavar="ID", help="A run's files, even if it failed.")]


@command(files, example="midwatch files push ./data -w reports")
def push(
    cli: Invocation,
    folder: _Folder,
    workspace: _Workspace = "default",
    delete: Annotated[bool, typer.Option("--delete", help="Remove what is gone from DIR.")] = False,
) -> None:
    """Commit what has changed in a local folder."""
    with _progress_bar(cli, "Pushing") as progress:
        pushed = cli.client.files.push(
            folder, workspace=workspace, delete=delete, progress=progress
        )
    _report(cli, pushed)


@command(files, example="midwatch files pull ./data -w reports --version 7")
def pull(
    cli: Invocation,
    folder: _Folder,
    workspace: _Workspace = "default",
    version: _Version = None,
    run: _Run = None,
) -> None:
    """Bring a local folder up to date, keeping the edits made in it."""
    with _progress_bar(cli, "Pulling") as progress:
        pulled = cli.client.files.pull(
            folder, workspace=workspace, version=version, run=run, progress=progress
        )
    _report(cli, pulled)


@command(files, example="midwatch files watch ./data -w reports")
def watch(cli: Invocation, folder: _Folder, workspace: _Workspace = "default") -> None:
    """Keep a local folder and the workspace in sync, until interrupted."""
    say(f"Watching {folder}; stop with Ctrl-C.")
    totals = {"push": 0, "pull": 0, "wait": 0}
    with suppress(KeyboardInterrupt):
        for kind, result, why in cli.client.files.watch(folder, workspace=workspace):
            totals[kind] += 1
            lines = [f"{kind}: {_summary(result)}", *result["warnings"]] if result else [str(why)]
            for line in lines:
                say(visible(line))
    cli.show({"pushes": totals["push"], "pulls": totals["pull"]})


@command(files, example="midwatch files ls out --version 3")
def ls(
    cli: Invocation,
    path: _Path = "",
    workspace: _Workspace = "default",
    version: _Version = None,
    run: _Run = None,
    shallow: Annotated[bool, typer.Option("--shallow", help="One folder, not all below.")] = False,
) -> None:
    """List files."""
    found = cli.client.files.ls(
        path, workspace=workspace, version=version, run=run, recursive=not shallow
    )
    cli.show(found, lambda _: table(("mode", "size", "modified", "path"), map(_file_row, found)))
    if not (found or path or cli.json):
        say(f"The workspace {workspace} has no files; `midwatch files push DIR` adds some.")


@command(files, example="midwatch files cat out/report.md")
def cat(
    cli: Invocation,
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file in the workspace.")],
    workspace: _Workspace = "default",
    version: _Version = None,
    run: _Run = None,
) -> None:
    """Print a file."""
    content = cli.client.files.stream(path, workspace=workspace, version=version, run=run)
    if cli.json:
        data = b"".join(content)
        try:
            cli.show({"encoding": "utf-8", "content": data.decode()})
        except UnicodeDecodeError:
            encoded = base64.b64encode(data).decode()
            cli.show({"encoding": "base64", "content": encoded})
    elif sys.stdout.isatty():
        # A job wrote this, so its control characters must not reach the terminal.
        for text in codecs.iterdecode(content, "utf-8", "backslashreplace"):
            sys.stdout.write(visible(text.replace("\r\n", "\n"), keep="\n\t"))
    else:
        sys.stdout.buffer.writelines(content)


@command(files, example="midwatch files log out/report.md")
def log(
    cli: Invocation,
    path: _Path = "",
    workspace: _Workspace = "default",
    limit: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only the newest.")] = None,
) -> None:
    """List the versions, or those that changed a path."""
    found = list(islice(cli.client.files.log(path, workspace=workspace), limit))
    header = ("version", "time", "by", "action", "changes", "paths")
    cli.show(found, lambda _: table(header, map(_version_row, found)))


@command(files, example="midwatch files diff 6 7 out/\nmidwatch files diff --run 7k2m9qx4c1vd")
def diff(
    cli: Invocation,
    old: Annotated[
        int | None, typer.Argument(metavar="[A]", min=0, help="A version; 0 is empty.")
    ] = None,
    new: Annotated[
        int | None, typer.Argument(metavar="[B]", min=0, help="Another version.")
    ] = None,
    path: _Path = "",
    workspace: _Workspace = "default",
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="What this run changed or proposes.")
    ] = None,
    names: Annotated[bool, typer.Option("--names", help="Leave out the changed lines.")] = False,
) -> None:
    """Show how two versions differ, or what a run changed."""
    if (run is None and new is None) or (run is not None and old is not None):
        raise typer.BadParameter("Give either two versions, or --run with a run's id.")
    changes = list(cli.client.files.diff(old, new, path, workspace=workspace, run=run))

    def lines(_: object) -> Iterator[str]:
        for change in changes:
            yield f"{change['change']} {change['path']}"
            if not names:
                patch = cli.client.files.patch(
                    old, new, change["path"], workspace=workspace, run=run
                )["text"]
                shown = "(binary, or too large to compare)\n" if patch is None else patch
                yield from shown.split("\n")[:-1]

    cli.show(changes, lines)
    if not (changes or cli.json):
        say("No file differs.")
    elif run and not cli.json and not cli.client.runs.get(run)["version"]:
        say("These changes are not committed.")


@command(app, example="midwatch undo 7k2m9qx4c1vd")
def undo(cli: Invocation, run: RunId) -> None:
    """Revert a run's changes to files, as a new version. Later edits stay."""
    _report(cli, cli.client.runs.undo(run))


@command(files, example="midwatch files restore --version 6 out/report.md")
def restore(
    cli: Invocation,
    version: Annotated[int, typer.Option(metavar="N", min=1, help="The version to go back to.")],
    path: _Path = "",
    workspace: _Workspace = "default",
) -> None:
    """Bring back a file, a folder or everything, as a new version."""
    _report(cli, cli.client.files.restore(version, path, workspace=workspace))


@command(files, example="midwatch files workspaces")
def workspaces(cli: Invocation) -> None:
    """List the workspaces."""
    found = cli.client.files.workspaces()
    rows = (
        (w["name"], w["version"], w["files"], rounded_size(w["size"]), local_time(w["time"]))
        for w in found
    )
    cli.show(found, lambda _: table(("name", "version", "files", "size", "changed"), rows))


@command(files, example="midwatch files verify")
def verify(cli: Invocation, workspace: Annotated[str | None, _WORKSPACE_OPTION] = None) -> None:
    """Read everything back and check it, in all workspaces unless one is named."""
    found = cli.client.files.verify(workspace=workspace)
    read = f"Read {pluralize(found['versions'], 'version')} and {rounded_size(found['bytes'])}"
    cli.show(found, lambda _: found["problems"] or [f"{read}; no damage was found."])
    if not found["ok"]:
        raise Damaged("Some stored data is damaged; restore the objects named from a backup.")


@command(files, example="midwatch files prune --keep 30d --all")
def prune(
    cli: Invocation,
    keep: Annotated[str, typer.Option(metavar="DURATION", help="How far back versions stay.")],
    workspace: _Workspace = "default",
    everywhere: Annotated[bool, typer.Option("--all", help="In every workspace.")] = False,
    logs: Annotated[bool, typer.Option("--logs", help="Also the logs of runs that old.")] = False,
) -> None:
    """Remove old versions and unused skills permanently. The newest version always stays."""
    done = cli.client.files.prune(keep, workspace=None if everywhere else workspace, logs=logs)
    cli.show(done, _pruned_lines)


def _pruned_lines(done: "Pruned") -> Iterator[str]:
    counts = {"log": done["logs"], "skill": done["skills"]}
    others = "".join(f", {pluralize(count, noun)}" for noun, count in counts.items() if count)
    freed, left = rounded_size(done["freed_bytes"]), rounded_size(done["stored_bytes"])
    versions = pluralize(done["versions"], "version")
    yield f"Removed {versions}{others}, freed {freed}; {left} is used."
    if done["log_bytes"]:
        yield f"Of that, {rounded_size(done['log_bytes'])} is logs; --logs removes the old ones."
    yield from done["warnings"]


@contextmanager
def _progress_bar(cli: Invocation, title: str) -> "Iterator[Progress | None]":
    if cli.json or not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (title, progress.BarColumn(), progress.DownloadColumn(binary_units=True))
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _report(cli: Invocation, result: "Pushed | Pulled") -> None:
    for warning in result["warnings"]:
        say(visible(warning))
    cli.show(result, lambda _: [_summary(result)])


def _summary(result: "Pushed | Pulled") -> str:
    changes = file_counts(result) or "no file changed"
    return (
        f"Version {result['version']}: {changes}."
        if result["version"]
        else f"{changes.capitalize()}."
    )


def _file_row(file: "FileInfo") -> tuple[object, ...]:
    ending = {"folder": "/", "link": f" -> {file['target']}"}.get(file["kind"], "")
    return (
        file["mode"],
        rounded_size(file["size"]),
        local_time(file["mtime"]),
        file["path"] + ending,
    )


def _version_row(version: "VersionInfo") -> tuple[object, ...]:
    more = version["added"] + version["changed"] + version["deleted"] > len(version["paths"][:3])
    named = ", ".join(version["paths"][:3] + ["…"] * more)
    when, counts = local_time(version["time"]), file_counts(version)
    return version["version"], when, version["actor"], version["action"], counts, named
