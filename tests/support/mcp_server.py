"""A notes server made with the official MCP SDK, over Streamable HTTP on loopback."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from mcp.server.mcpserver import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from starlette.responses import PlainTextResponse

from tests.support.serving import serving


@dataclass
class Notes:
    url: str
    notes: dict = field(default_factory=lambda: {"todo": "Fix the test.", "idea": "Sleep more."})
    calls: list = field(default_factory=list)  # The name of each tool that ran.


@contextmanager
def notes_server(host, token=None, **options):
    """Serves list_notes, get_note, delete_note and erase_all at /mcp of one of the `upstreams`.

    With `token`, it answers only to that bearer token. `options` go to `streamable_http_app`.
    """
    state, server = Notes(f"{host.url}/mcp"), MCPServer("notes", log_level="WARNING")

    @server.tool()
    def list_notes() -> str:
        """The names of all notes."""
        state.calls.append("list_notes")
        return ", ".join(state.notes)

    @server.tool()
    def get_note(name: str) -> str:
        """The text of a note."""
        state.calls.append("get_note")
        return state.notes[name]

    @server.tool()
    def delete_note(name: str) -> str:
        """Delete a note."""
        state.calls.append("delete_note")
        del state.notes[name]
        return f"Deleted {name}."

    @server.tool()
    def erase_all() -> str:
        """Delete every note."""
        state.calls.append("erase_all")
        state.notes.clear()
        return "Erased."

    security = TransportSecuritySettings(allowed_hosts=[host.name])
    app = server.streamable_http_app(transport_security=security, **options)

    async def authorized(scope, receive, send):
        given = dict(scope.get("headers", ())).get(b"authorization", b"").decode()
        refused = token and scope["type"] == "http" and given != f"Bearer {token}"
        await (PlainTextResponse("Wrong token.", 401) if refused else app)(scope, receive, send)

    with serving(authorized) as url:
        host.forward(urlsplit(url).port)
        yield state
