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
from midwatch.service.workspaces import edits, history, prune, reads, undo, verify

router = APIRouter(prefix=TENANT, tags=["files"])

_WORKSPACE = "/workspaces/{workspace}"
_BYTES = "application/octet-stream"


async def _target(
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


_Target = Annotated[tuple[Context, Caller, str, str], Depends(_target)]
_Body = Annotated[Iterator[bytes], Depends(_body)]
_Path = Annotated[str, Query(description=r"A byte that is not UTF-8 is written like \xff.")]
_Version = Annotated[int | None, Query(ge=0, description="The default is the head; 0 is empty.")]
_Run = Annotated[str | None, Query(description="Read this run's files instead of a version.")]


def _request_body(media_type: str) -> dict[str, Any]:
    content = {media_type: {"schema": {"type": "string", "format": "binary"}}}
    return {"requestBody": {"content": content}, **body_limit(None)}


def _response_body(media_type: str) -> dict[str, Any]:
    return {"response_class": StreamingResponse, "responses": {200: {"content": {media_type: {}}}}}


@router.get("/workspaces")
def list_workspaces(
    ctx: ContextDep, caller: CallerDep, tenant: str, after: After = None, limit: Limit = PAGE_SIZE
) -> Page[WorkspaceInfo]:
    return reads.workspaces(ctx, caller, tenant, after, limit)


@router.get(_WORKSPACE)
def get_workspace(target: _Target) -> WorkspaceInfo:
    return reads.workspace(*target)


@router.get(_WORKSPACE + "/files")
def list_folder(
    target: _Target,
    path: _Path = "",
    version: _Version = None,
    run: _Run = None,
    after: After = None,
    limit: Limit = PAGE_SIZE,
) -> Page[FileInfo]:
    return reads.folder(*target, path, version=version, run=run, after=after, limit=limit)


@router.get(_WORKSPACE + "/content", **_response_body(_BYTES))
def read_file(
    target: _Target, path: _Path, version: _Version = None, run: _Run = None
) -> StreamingResponse:
    info, content = reads.read(*target, path, version=version, run=run)
    first = next(content, b"")  # Before the headers go out, so an error gets its status.
    headers = {"Content-Length": str(info["size"]), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(chain([first], content), media_type=_BYTES, headers=headers)


@router.put(_WORKSPACE + "/content", openapi_extra=_request_body(_BYTES))
def write_file(target: _Target, path: _Path, body: _Body) -> Pushed:
    return edits.upload(*target, path, body)


@router.get(_WORKSPACE + "/manifest", **_response_body(transfer.MEDIA_TYPE))
def get_manifest(
    target: _Target, path: _Path = "", version: _Version = None, run: _Run = None
) -> StreamingResponse:
    """Every entry at or below a path, in the transfer format of docs/storage.md."""
    body = reads.manifest(*target, path, version=version, run=run)
    return StreamingResponse(body, media_type=transfer.MEDIA_TYPE)


@router.post(
    _WORKSPACE + "/download",
    openapi_extra=body_limit(16 * MiB),
    **_response_body(transfer.MEDIA_TYPE),
)
def download_files(
    target: _Target,
    paths: Annotated[list[str], Body(embed=True, max_length=20_000)],
    version: _Version = None,
    run: _Run = None,
) -> StreamingResponse:
    """These paths with their content, in the transfer format of docs/storage.md."""
    body = reads.download(*target, paths, version=version, run=run)
    return StreamingResponse(body, media_type=transfer.MEDIA_TYPE)


@router.post(_WORKSPACE + "/push", openapi_extra=_request_body(transfer.MEDIA_TYPE))
def push_files(target: _Target, body: _Body) -> Pushed:
    """Commit many changes as one version, from the transfer format of docs/storage.md."""
    return edits.push(*target, transfer.Decoder(body))


@router.get(_WORKSPACE + "/versions")
def list_versions(
    target: _Target, path: _Path = "", after: After = None, limit: Limit = PAGE_SIZE
) -> Page[VersionInfo]:
    return history.log(*target, path, after=after, limit=limit)


@router.get(_WORKSPACE + "/changes")
def list_changes(
    target: _Target,
    old: _Version = None,
    new: _Version = None,
    run: _Run = None,
    path: _Path = "",
    after: After = None,
    limit: Annotated[int, Query(ge=1, le=20_000)] = PAGE_SIZE,
) -> Page[FileChange]:
    return history.changes(*target, old, new, path, run=run, after=after, limit=limit)


@router.get(_WORKSPACE + "/patch")
def get_patch(
    target: _Target, path: _Path, old: _Version = None, new: _Version = None, run: _Run = None
) -> Patch:
    return history.patch(*target, old, new, path, run=run)


@router.post(_WORKSPACE + "/restore")
def restore_version(
    target: _Target, version: Annotated[int, Body(ge=1)], path: Annotated[str, Body()] = ""
) -> Pushed:
    return edits.restore(*target, version, path)


@router.post("/runs/{run}/undo")
def undo_run(ctx: ContextDep, caller: CallerDep, tenant: str, run: str) -> Pushed:
    """Make a version that reverts the run's changes, except where they were changed again."""
    return undo.undo(ctx, caller, tenant, run)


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
    logs: Annotated[bool, Query(description="Also remove the logs of old runs.")] = False,
) -> Pruned:
    return prune.prune(ctx, caller, tenant, workspace, parse_duration(keep), logs=logs)
