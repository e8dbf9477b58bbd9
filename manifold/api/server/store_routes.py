"""The store's routes: one for each of `manifold.operations`, and the downloads of files."""

import asyncio
import inspect
import io
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Response
from fastapi.responses import StreamingResponse

from manifold import limits
from manifold.api.middleware.responses import json_response
from manifold.backend import Operation
from manifold.codecs import safetensors, u24
from manifold.errors import InvalidInput, TooLarge
from manifold.export import reader, writer
from manifold.operations import OPERATIONS
from manifold.schemas import metadata
from manifold.schemas.literals import Dtype, ExportFormat
from manifold.schemas.tensors import Array
from manifold.storage import checkpoints
from manifold.storage.catalog.experiments import RUNNING_HEADER, running
from manifold.storage.checkpoint_files import in_parts
from manifold.store import Store

_BINARY = "application/octet-stream"
_BINARY_BODY = {
    "requestBody": {
        "required": True,
        "content": {_BINARY: {"schema": {"type": "string", "format": "binary"}}},
    }
}
_RunningDesign = Annotated[
    str | None, Header(alias=RUNNING_HEADER, pattern=r"^[0-9a-f]{64}$", include_in_schema=False)
]


class Queues:
    """Makes the routes of a queue run one at a time. Waiting there takes no thread from search."""

    def __init__(self) -> None:
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def of(self, name: str | None) -> list[Any]:
        """Return the dependencies that put a route in this queue, if it has one."""

        async def hold_lock() -> AsyncIterator[None]:
            async with self._locks[str(name)]:
                yield

        return [Depends(hold_lock)] if name else []


def router(store: Store, queues: Queues) -> APIRouter:
    routes = APIRouter()
    _add_downloads(routes, store)
    # A ref may hold slashes, so `/states/{ref}` would take another route's suffix for a part of it.
    for operation in sorted(OPERATIONS, key=lambda each: each.path.endswith("{ref}")):
        routes.add_api_route(
            operation.path.replace("{ref}", "{ref:path}"),
            _endpoint(store, operation),
            methods=[operation.method],
            name=operation.function.__name__,
            description=inspect.getdoc(operation.function),
            tags=[operation.tag],
            dependencies=queues.of(operation.queue),
            response_model=operation.signature.return_annotation,
            openapi_extra=_BINARY_BODY if operation.upload else None,
        )
    return routes


def _endpoint(store: Store, operation: Operation[..., Any]) -> Callable[..., Response]:
    """Build the function that FastAPI calls, with a signature that says what to parse."""

    def endpoint(request: Any = None, body: bytes = b"", **arguments: Any) -> Response:
        if request is not None:
            arguments |= operation.arguments(request)
        if operation.upload:
            name, upload = operation.upload
            max_rows = upload.max_rows
            arguments[name] = decode_tensor(body, max_rows(arguments)) if max_rows else body
            if operation.in_header:
                arguments[operation.in_header] = metadata.from_header(safetensors.decode(body)[1])
        with running(arguments.pop("running_design", None)):
            return json_response(store.backend.call(operation, **arguments))

    parsed: dict[str, Any] = {}
    if operation.has_ref_in_path:
        parsed["ref"] = str
    if operation.upload:
        parsed["body"] = Annotated[bytes, Depends(_read_body)]
    if operation.request.model_fields:
        model = operation.request
        parsed["request"] = model if operation.json else Annotated[model, Query()]
    keyword = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    parameters = [keyword(name, annotation=kind) for name, kind in parsed.items()]
    if not operation.read_only:
        parameters.append(keyword("running_design", annotation=_RunningDesign, default=None))
    endpoint.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return endpoint


async def _read_body(request: Request) -> bytes:
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InvalidInput("Send the file itself as the body, as `curl --data-binary @FILE` does.")
    # `request.body()` would hold the parts and their join at once.
    body = io.BytesIO()
    async for part in request.stream():
        body.write(part)
    return body.getvalue()


def decode_tensor(body: bytes, max_rows: int) -> Array:
    """Return the only tensor in a safetensors file."""
    tensors, _ = safetensors.decode(body)
    if len(tensors) != 1:
        raise InvalidInput(f"The file has {len(tensors)} tensors. Send exactly one.")
    (tensor,) = tensors.values()
    if tensor.ndim > 1 and len(tensor) > max_rows:
        raise TooLarge(
            f"The tensor has {len(tensor):,} rows, and this request may have {max_rows:,}. "
            "Send it in parts."
        )
    return tensor


def _add_downloads(routes: APIRouter, store: Store) -> None:
    """Add the routes that answer with a file. An operation always answers with JSON."""

    @routes.get("/v1/states/{ref:path}/tensor", response_class=Response, tags=["states"])
    def get_tensor(
        ref: str, format: ExportFormat = "sigcap", dtype: Dtype | None = None
    ) -> Response:
        """Get the State as a file. sigcap is bit for bit, and the engine takes it as a `source`."""
        state = store.get(ref)
        name = f"{state.id}{writer.suffix_of(format)}"
        return Response(
            writer.encode_state(store, state, format, dtype),
            media_type=_BINARY,
            headers={"Content-Disposition": f'attachment; filename="{name}"'},
        )

    @routes.get("/v1/tensors", response_class=Response, tags=["states"])
    def get_tensors(id: Annotated[list[str], Query(max_length=limits.FETCHED)]) -> Response:
        """Get a safetensors file with the tensor of each of these States, under its id."""
        states = list({state.id: state for state in map(store.get, id)}.values())
        if next(reader.read_chunks(states)) != states:
            raise TooLarge(f"Those hold over {limits.FETCHED_BYTES:,} bytes. Ask for fewer.")
        found = zip((state.id for state in states), store.backend.read_tensors(states), strict=True)
        return Response(safetensors.encode(dict(found)), media_type=_BINARY)

    @routes.get("/v1/checkpoints/files/{hash}", response_class=Response, tags=["checkpoints"])
    def get_checkpoint_file(hash: Annotated[str, Path(pattern=r"^[0-9a-f]{32}$")]) -> Response:
        """Get a segment of a checkpoint, which is a safetensors file."""
        content = checkpoints.read(store.storage, hash)
        headers = {"Content-Length": str(len(content))}
        return StreamingResponse(in_parts(content), 200, headers, _BINARY)

    @routes.get("/v1/turns/tokens.u24", response_class=Response, tags=["recall"])
    def packed_tokens(conversation: str, position: int, scope: str | None = None) -> Response:
        """Get a turn's token ids as little-endian U24.

        The header `X-Tokenizer` names the tokenizer, percent-encoded.
        """
        found = store.tokens(conversation, position, scope=scope)
        headers = {"X-Tokenizer": quote(found.tokenizer or "")}
        return Response(u24.encode(found.token_ids), 200, headers, _BINARY)
