"""What all commands share: `--json`, `--tenant`, output, and errors as exit codes."""

import inspect
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from datetime import datetime
from functools import cached_property
from itertools import count, islice, zip_longest
from textwrap import indent
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from midwatch.cli.help import Commands
from midwatch.model.errors import MidwatchError
from midwatch.model.text.escape import visible
from midwatch.model.units import parse_time

if TYPE_CHECKING:
    from midwatch.client import Client

T = TypeVar("T")
Command = TypeVar("Command", bound=Callable[..., None])

RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]
TaskName = Annotated[str, typer.Argument(metavar="TASK", help="The task's name.")]

_Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
_Tenant = Annotated[
    str | None, typer.Option("--tenant", metavar="NAME", help="Act for this tenant (operators).")
]
_SHARED = [
    inspect.Parameter("as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Json),
    inspect.Parameter(
        "as_tenant", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_Tenant
    ),
]


class Invocation:
    """One use of a command. It is each command's first argument."""

    def __init__(
        self, exits: ExitStack, context: typer.Context, as_json: bool, tenant: str | None
    ) -> None:
        self._exits = exits
        self._shown = False
        self.context = context
        self.json = as_json
        self.tenant = tenant

    @cached_property
    def client(self) -> "Client":
        import httpcore

        from midwatch.client import Client

        # httpx has no setting for the read size. At its 64 KiB, a large pull uses more CPU.
        httpcore.HTTP11Connection.READ_NUM_BYTES = 256 * 1024
        return self._exits.enter_context(Client(tenant=self.tenant))

    @property
    def interactive(self) -> bool:
        return sys.stdin.isatty() and sys.stderr.isatty() and not self.json

    def show(self, document: T, lines: Callable[[T], Iterable[str]] | None = None) -> None:
        """Print the command's result: as JSON if asked, else as these lines."""
        self._shown = True
        if self.json:
            print(json.dumps(document, indent=2), flush=True)
        elif lines:
            for line in lines(document):
                print(visible(line, keep="\t"))

    def stream(self, items: Iterator[T], lines: Callable[[Iterator[T]], Iterable[str]]) -> int:
        """Like `show` for a list of any length, printed as it arrives. Returns its length."""
        counter = count()
        counted = (item for item, _ in zip(items, counter, strict=False))
        for line in _json_array(counted) if self.json else lines(counted):
            self._shown = True
            print(line if self.json else visible(line, keep="\t"))
        return next(counter)

    def fail(self, error: MidwatchError) -> None:
        say(str(error))
        if not self._shown:
            self.show({"error": {"code": error.code, "message": str(error)}})


def say(message: str) -> None:
    """Tell the user something, on stderr."""
    sys.stdout.flush()
    print(visible(message, keep="\n\t"), file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Aligned columns, or nothing at all if there is no row."""
    return [*long_table(header, rows, ahead=None)]


def long_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], ahead: int | None = 1000
) -> Iterator[str]:
    """A table that reads only so many rows ahead. A later row that is wider widens its column."""
    cells = (["-" if cell is None else visible(str(cell)) for cell in row] for row in rows)
    top = [[title.upper() for title in header]] if header else []
    widths: list[int] = []
    while batch := list(islice(cells, ahead)):
        needed = (max(map(len, column)) for column in zip(*top, *batch, strict=True))
        widths = [max(pair) for pair in zip_longest(widths, needed, fillvalue=0)]
        yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in top + batch)
        top = []


def _json_array(items: Iterator[object]) -> Iterator[str]:
    """The same text as `json.dumps` gives for a list, in pieces."""
    texts = (indent(json.dumps(item, indent=2), "  ") for item in items)
    if (last := next(texts, None)) is None:
        yield "[]"
        return
    yield "["
    for text in texts:
        yield f"{last},"
        last = text
    yield f"{last}\n]"


def local_time(time: str | None) -> str | None:
    """Format an API timestamp in the user's time zone."""
    return time and f"{datetime.fromisoformat(time).astimezone():%Y-%m-%d %H:%M:%S}"


def parse_local_time(text: str | None, *, ahead: bool) -> datetime | None:
    """Read an option's time or duration in the user's time zone."""
    if text is None:
        return None
    from tzlocal import get_localzone

    return parse_time(text, datetime.now(get_localzone()), ahead=ahead)


def group(parent: typer.Typer, name: str, summary: str, *, example: str = "") -> typer.Typer:
    """A command with subcommands, such as `files`."""
    app = typer.Typer(cls=Commands, help=summary, no_args_is_help=True, epilog=_epilog(example))
    parent.add_typer(app, name=name)
    return app


def command(
    app: typer.Typer, name: str | None = None, *, example: str, failure: int = 1, **options: Any
) -> Callable[[Command], Command]:
    """Register `function(cli: Invocation, ...)`. `failure` is its exit code for our errors."""

    def register(function: Command) -> Command:
        title = name or function.__name__
        app.command(title, epilog=_epilog(example), **options)(_callback(function, failure))
        return function

    return register


def listing(
    parent: typer.Typer, name: str, *, example: str
) -> Callable[[Callable[..., None]], typer.Typer]:
    """A command that also has subcommands, such as `tasks` and `tasks rm`. It becomes their app."""

    def register(function: Callable[..., None]) -> typer.Typer:
        app = typer.Typer(cls=Commands, epilog=_epilog(example))
        app.callback(invoke_without_command=True)(_callback(function, 1))
        parent.add_typer(app, name=name)
        return app

    return register


def _epilog(example: str) -> str | None:
    # Click does not rewrap a paragraph that starts with a backspace.
    return "\b\nExample:\n  " + example.replace("\n", "\n  ") if example else None


def _callback(function: Callable[..., None], failure: int) -> Callable[..., None]:
    def callback(
        context: typer.Context, as_json: bool, as_tenant: str | None, **given: Any
    ) -> None:
        if context.invoked_subcommand:
            return
        outer = context.parent.params if context.parent else {}
        with ExitStack() as exits:
            cli = Invocation(
                exits,
                context,
                as_json or outer.get("as_json", False),
                as_tenant or outer.get("as_tenant"),
            )
            try:
                function(cli, **given)
                sys.stdout.flush()
            except BrokenPipeError:
                # The reader, such as `head`, closed the pipe. The flush at exit would fail too.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                raise typer.Exit(141) from None
            except (MidwatchError, OSError) as error:
                cli.fail(error if isinstance(error, MidwatchError) else _from_os_error(error))
                raise typer.Exit(failure) from None

    own = list(inspect.signature(function).parameters.values())[1:]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter("context", kind, annotation=typer.Context), *own, *_SHARED]
    callback.__dict__["__signature__"] = inspect.Signature(parameters)
    callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    callback.__doc__ = function.__doc__
    return callback


def _from_os_error(error: OSError) -> MidwatchError:
    place = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
    return MidwatchError(f"{place}{error.strerror or error}; fix that and try again.")
