"""Routes: workspaces and their files."""

from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any

from anyio import from_thread
from fastapi import APIRouter, Body, Depends, Query, Request
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from midwatch.api.dependencies import TENANT, After, CallerDep, ContextDep, Limit
from midwatch.api.limits import body_limit
from midwatch.model.access import Caller
from midwatch.model.errors import Invalid
from midwatch.model.files import transfer
from midwatch.model.files.types import (
    FileChange,
    FileInfo,
    Patch,
    Pruned,
    Pushed,
    Verified,
    VersionInfo,
    WorkspaceInfo,
)
from midwatch.model.page import PAGE_SIZE, Page
from midwatch.model.units import MiB, parse_duration
from midwatch.service.context import Context
from midwatch.service.workspaces import edits, history, prune, reads, verify

router = APIRouter(prefix=TENANT, tags=["files"])

_ONE = "/workspaces/{workspace}"
_BYTES = "application/octet-stream"


async def _where(
    ctx: ContextDep, caller: CallerDep, tenant: str, workspace: str
) -> tuple[Context, Caller, str, str]:
    return ctx, caller, tenant, workspace


async def _body(request: Request) -> Iterator[bytes]:
    """The request's body, for a route that runs in a thread, a block at a time."""
    stream = request.stream()

    async def block() -> bytes:
        pieces, size = [], 0
        try:
            while size < transfer.BLOCK and (piece := await anext(stream, b"")):
                pieces.append(piece)
                size += len(piece)
        except ClientDisconnect:
            raise Invalid("The upload was cut off before its end; try again.") from None
        return b"".join(pieces)

    return iter(lambda: from_thread.run(block), b"")


_Where = Annotated[tuple[Context, Caller, str, str], Depends(_where)]
_Body = Annotated[Iterator[bytes], Depends(_body)]
_Path = Annotated[str, Query(description=r"A byte that is not UTF-8 is written like \xff.")]
_Version = Annotated[int | None, Query(ge=0, description="The default is the head; 0 is empty.")]
_Run = Annotated[str | None, Query(description="What this run left, in place of a version.")]


def _takes(media_type: str) -> dict[str, Any]:
    content = {media_type: {"schema": {"type": "string", "format": "binary"}}}
    return {"requestBody": {"content": content}, **body_limit(None)}


def _gives(media_type: str) -> dict[str, Any]:
    return {"response_class": StreamingResponse, "responses": {200: {"content": {media_type: {}}}}}


@router.get("/workspaces")
def list_workspaces(
    ctx: ContextDep, caller: CallerDep, tenant: str, after: After = None, limit: Limit = PAGE_SIZE
) -> Page[WorkspaceInfo]:
    return reads.workspaces(ctx, caller, tenant, after, limit)


@router.get(_ONE)
def get_workspace(where: _Where) -> WorkspaceInfo:
    return reads.workspace(*where)


@router.get(_ONE + "/files")
def list_folder(
    where: _Where,
    path: _Path = "",
    version: _Version = None,
    run: _Run = None,
    after: After = None,
    limit: Limit = PAGE_SIZE,
) -> Page[FileInfo]:
    return reads.folder(*where, path, version=version, run=run, after=after, limit=limit)


@router.get(_ONE + "/content", **_gives(_BYTES))
def read_file(
    where: _Where, path: _Path, version: _Version = None, run: _Run = None
) -> StreamingResponse:
    info, content = reads.read(*where, path, version=version, run=run)
    first = next(content, b"")  # While an error can still be told.
    headers = {"Content-Length": str(info["size"]), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(chain([first], content), media_type=_BYTES, headers=headers)


@router.put(_ONE + "/content", openapi_extra=_takes(_BYTES))
def write_file(where: _Where, path: _Path, body: _Body) -> Pushed:
    return edits.upload(*where, path, body)


@router.get(_ONE + "/manifest", **_gives(transfer.MEDIA_TYPE))
def get_manifest(
    where: _Where, path: _Path = "", version: _Version = None, run: _Run = None
) -> StreamingResponse:
    """Every entry at or below a path, in the transfer format of docs/storage.md."""
    body = reads.manifest(*where, path, version=version, run=run)
    return StreamingResponse(body, media_type=transfer.MEDIA_TYPE)


@router.post(_ONE + "/download", openapi_extra=body_limit(16 * MiB), **_gives(transfer.MEDIA_TYPE))
def download_files(
    where: _Where,
    paths: Annotated[list[str], Body(embed=True, max_length=20_000)],
    version: _Version = None,
    run: _Run = None,
) -> StreamingResponse:
    """These paths with their content, in the transfer format of docs/storage.md."""
    body = reads.download(*where, paths, version=version, run=run)
    return StreamingResponse(body, media_type=transfer.MEDIA_TYPE)


@router.post(_ONE + "/push", openapi_extra=_takes(transfer.MEDIA_TYPE))
def push_files(where: _Where, body: _Body) -> Pushed:
    """Commit many changes as one version, from the transfer format of docs/storage.md."""
    return edits.push(*where, transfer.Decoder(body))


@router.get(_ONE + "/versions")
def list_versions(
    where: _Where, path: _Path = "", after: After = None, limit: Limit = PAGE_SIZE
) -> Page[VersionInfo]:
    return history.log(*where, path, after=after, limit=limit)


@router.get(_ONE + "/changes")
def list_changes(
    where: _Where,
    old: _Version = None,
    new: _Version = None,
    run: _Run = None,
    path: _Path = "",
    after: After = None,
    limit: Annotated[int, Query(ge=1, le=20_000)] = PAGE_SIZE,
) -> Page[FileChange]:
    return history.changes(*where, old, new, path, run=run, after=after, limit=limit)


@router.get(_ONE + "/patch")
def get_patch(
    where: _Where, path: _Path, old: _Version = None, new: _Version = None, run: _Run = None
) -> Patch:
    return history.patch(*where, old, new, path, run=run)


@router.post(_ONE + "/restore")
def restore_version(
    where: _Where, version: Annotated[int, Body(ge=1)], path: Annotated[str, Body()] = ""
) -> Pushed:
    return edits.restore(*where, version, path)


@router.post("/storage/verify")
def verify_storage(
    ctx: ContextDep, caller: CallerDep, tenant: str, workspace: str | None = None
) -> Verified:
    return verify.verify(ctx, caller, tenant, workspace)


@router.post("/storage/prune")
def prune_storage(
    ctx: ContextDep,
    caller: CallerDep,
    tenant: str,
    keep: Annotated[str, Query(examples=["30d"])],
    workspace: Annotated[str | None, Query(description="The default is all.")] = None,
) -> Pruned:
    return prune.prune(ctx, caller, tenant, workspace, parse_duration(keep))
