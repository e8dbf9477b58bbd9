"""`manifold.connect`: a store's calls, sent to a server over HTTP."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO
from urllib.parse import quote, urlencode, urlsplit

import numpy as np
import urllib3
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from manifold import limits, operations, validation
from manifold.backend import Operation, P, R
from manifold.codecs import safetensors, sigcap
from manifold.codecs.segments import Content
from manifold.errors import Damaged, InvalidInput, TooLarge, Unavailable, error_class
from manifold.ingest import uploads
from manifold.ingest.find import FileFinder, Progress
from manifold.ingest.sources import Paths, SourceFile
from manifold.runs import recording
from manifold.schemas import hashing, metadata, tensors
from manifold.schemas.base import validated
from manifold.schemas.checkpoints import StoredFile
from manifold.schemas.exchanges import Recorded, Recording
from manifold.schemas.exports import Place
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.schemas.literals import Site
from manifold.schemas.metadata import Labels
from manifold.schemas.responses import ErrorResponse
from manifold.schemas.states import Loader, Payload, Space, State, ref_list
from manifold.schemas.tensors import Array
from manifold.storage.catalog.experiments import RUNNING, RUNNING_HEADER
from manifold.storage.checkpoint_files import in_parts
from manifold.store import BaseStore

_DEFAULT_URL = "http://127.0.0.1:8750"
_POOL_SIZE = 16
_NO_RETRIES = urllib3.Retry(False, redirect=False)


def connect(
    url: str = _DEFAULT_URL, api_key: str | None = None, *, timeout: float = 600
) -> "RemoteStore":
    """Connect to the store that `manifold serve` offers. Nothing is sent until the first call.

    Args:
        url: The server's address.
        api_key: The server's key or its read key, if it has one.
        timeout: How many seconds to wait for a reply.
    """
    return RemoteStore(RemoteBackend(url, api_key, timeout))


class RemoteStore(BaseStore):
    """A store on a server. Get one with `manifold.connect`.

    It has the calls, results and errors of a local `Store`, except `push` and `pull`. `ingest`
    reads the files on this machine and uploads them, and engines run on this machine too.

    Attributes:
        url: The server's address.
    """

    def __init__(self, backend: "RemoteBackend") -> None:
        super().__init__(backend)
        self.url = backend.url

    def __repr__(self) -> str:
        return f"<RemoteStore {self.url}>"

    def __len__(self) -> int:
        return self.page(limit=1).total


class RemoteBackend:
    """A `Backend` that sends each operation to its route, and raises the error that comes back."""

    recheck_seconds = 1.0
    writes = 0

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.url = validation.url(url, _DEFAULT_URL, "`api_key`, or MANIFOLD_API_KEY in a shell")
        self._headers = validation.bearer_header(api_key)
        self._timeout = timeout
        # By process, since a forked child that shared its parent's sockets would read its replies.
        self._pools: dict[int, urllib3.HTTPConnectionPool] = {}
        self._prefix = urlsplit(self.url).path

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pools": {}}

    def call(self, operation: Operation[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        arguments = dict(zip(operation.signature.parameters, args, strict=False)) | kwargs
        request, path = _build_request(operation, arguments), operation.path
        if operation.has_ref_in_path:
            path = path.format(ref=_quote_ref(arguments["ref"]))
        if operation.json:
            content = self._send(operation.method, path, body=request)
        else:
            file = _encode_upload(operation, arguments)
            content = self._send(operation.method, path, _query_of(request), file)
        self.writes += not operation.read_only
        response: type[R] = operation.signature.return_annotation
        loader = Loader(self._load_payload, self.read_labels, self._read_unscoped_labels)
        try:
            return response.model_validate_json(content, context=loader)
        except ValidationError:
            raise Unavailable(f"{self.url} does not answer as Manifold. Check the URL.") from None

    def ingest(
        self,
        paths: Paths,
        options: IngestOptions,
        endpoint_url: str | None,
        ray: str | None,
        progress: Progress | None,
    ) -> IngestReport:
        if ray is not None:
            raise InvalidInput(
                "Ray's workers write to the store's folder, which a server does not offer. Open "
                "the folder itself, on a machine that has it, or leave `ray` out."
            )
        report = IngestReport()
        files = FileFinder(endpoint_url).find_and_read(paths, report, progress)
        return self.ingest_files(files, options, report)

    def ingest_files(
        self, files: Iterable[SourceFile], options: IngestOptions, report: IngestReport
    ) -> IngestReport:
        for archive in uploads.pack(files, report):
            report.extend(self.call(operations.upload_files, archive, options))
        return report

    def record_exchanges(self, what: Recording, deposits: Sequence[SourceFile]) -> Recorded:
        report = self.ingest_files(deposits, IngestOptions(as_model=what.as_model), IngestReport())
        recorded = self._record(what)
        recording.raise_for_failures(report)
        return recorded

    def read_tensors(self, states: Sequence[State]) -> list[Array]:
        query = {"id": [state.id for state in states]}
        data = self._send("GET", "/v1/tensors", query)
        found, _ = safetensors.decode(data, max((state.rows for state in states), default=None))
        return [_require_unaltered(state, found.get(state.id)) for state in states]

    def read_places(self, states: Sequence[State]) -> list[Place]:
        return self.call(operations.places, ref_list(states)).places

    def read_deposit(self, state: State) -> bytes:
        return self._download(state)[0]

    def read_segment(self, file: StoredFile) -> Content:
        content = self._send("GET", f"/v1/checkpoints/files/{file.hash}")
        if hashing.content_hash(content) != file.hash:
            raise Damaged(f"The checkpoint file {file.hash} was altered on the way.")
        return content

    def upload_segment(self, content: Content) -> list[StoredFile]:
        return [self.call(operations.upload_checkpoint_part, part) for part in in_parts(content)]

    def read_labels(self, ids: list[str]) -> list[Labels]:
        return self.call(operations.get_labels, ids).labels

    def count_edits(self, space: Space) -> int:
        site = validation.one_of(space.site, Site, "site")
        return self.call(operations.count_edits, space.model, space.layer, site).count

    def create_copy(self, space: Space) -> BinaryIO:
        return tempfile.TemporaryFile()

    def close(self) -> None:
        if (pool := self._pools.pop(os.getpid(), None)) is not None:
            pool.close()

    def _pool(self) -> urllib3.HTTPConnectionPool:
        # urllib3, because httpx takes as long over one request as the server over a search.
        if (pool := self._pools.get(os.getpid())) is None:
            timeout = urllib3.Timeout(connect=10, read=self._timeout)
            pool = self._pools[os.getpid()] = urllib3.connection_from_url(
                self.url, maxsize=_POOL_SIZE, retries=_NO_RETRIES, timeout=timeout
            )
        return pool

    def _record(self, what: Recording) -> Recorded:
        """Send a recording, in halves if it is too large and no mount ties it together."""
        half = 0 if what.mounts else len(what.exchanges) // 2
        if not half or len(what.model_dump_json().encode()) <= limits.JSON_BODY_BYTES:
            return self.call(operations.record_exchanges, what)
        first, second = (
            self._record(what.model_copy(update={"exchanges": exchanges}))
            for exchanges in (what.exchanges[:half], what.exchanges[half:])
        )
        return Recorded(**{name: items + getattr(second, name) for name, items in first})

    def _load_payload(self, state: State) -> Payload:
        """Fetch a State's tensor. Each State that arrives calls this when it is first read."""
        return self._download(state)[1]

    def _read_unscoped_labels(self, ids: list[str]) -> list[Labels]:
        return self.call(operations.get_labels, ids, unscoped_only=True).labels

    def _download(self, state: State) -> tuple[bytes, Payload]:
        data = self._send("GET", f"/v1/states/{state.id}/tensor")
        draft = sigcap.drafts(sigcap.decode(data), model=state.model, layer=None, source=None)[0]
        _require_unaltered(state, draft.payload.tensor)
        return data, draft.payload

    def _send(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: BaseModel | bytes | None = None,
    ) -> bytes:
        content = body.model_dump_json().encode() if isinstance(body, BaseModel) else body
        if content and len(content) > limits.BODY_BYTES:
            raise TooLarge(f"One request may carry {limits.BODY_BYTES:,} bytes. Send it in parts.")
        given = {
            name: json.dumps(value) if isinstance(value, dict) else value
            for name, value in (query or {}).items()
            if value is not None
        }
        target = f"{self._prefix}{path}?{urlencode(given, doseq=True, errors='replace')}"
        if len(target) > limits.URL_BYTES:
            raise TooLarge(
                f"This call's arguments travel in a URL, which may have {limits.URL_BYTES:,} "
                "bytes. If `where` lists many values, use `select` or `search`, or a range."
            )
        headers = dict(self._headers)
        if isinstance(body, BaseModel):
            headers["Content-Type"] = "application/json"
        if design_hash := RUNNING.get():
            headers[RUNNING_HEADER] = design_hash
        try:
            response = self._pool().urlopen(method, target, content, headers, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            raise Unavailable(
                f"No answer from {self.url} ({error}). Check that `manifold serve` runs there."
            ) from error
        if response.status == 200:
            return response.data
        try:
            problem = ErrorResponse.model_validate_json(response.data).error
        except ValidationError:
            raise Unavailable(
                f"{self.url} answered {response.status} without a reason. Check the URL and "
                "the server's log."
            ) from None
        if response.status == 500:
            raise Unavailable(problem.message)
        raise error_class(problem.code)(problem.message, problem.candidates)


def _build_request(operation: Operation[..., Any], arguments: Mapping[str, Any]) -> BaseModel:
    if operation.record:
        return arguments[operation.record.name]  # type: ignore[no-any-return]
    known = operation.request.model_fields
    fields = {
        name: value.ravel().tolist() if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
        if name in known
    }
    return validated(operation.request, **fields)


def _query_of(request: BaseModel) -> dict[str, Any]:
    """Return the fields that differ from their defaults. Both ends pay for each byte of a URL."""
    fields = type(request).model_fields
    return {name: value for name, value in vars(request).items() if value != fields[name].default}


def _quote_ref(ref: Any) -> str:
    # Dots are escaped too, or a ref of ".." would be read as a step up the path.
    return quote(ref, safe="").replace(".", "%2E")


def _encode_upload(operation: Operation[..., Any], arguments: Mapping[str, Any]) -> bytes | None:
    if operation.upload is None:
        return None
    name, upload = operation.upload
    value = arguments[name]
    if upload.max_rows is None:
        return bytes(value)
    labels = arguments.get(operation.in_header) if operation.in_header else None
    matrix = np.empty((0, 1)) if tensors.has_no_rows(value) else tensors.as_matrix(value)
    header = None if labels is None else {metadata.IN_FILE: to_json(labels).decode()}
    return safetensors.encode({"tensor": matrix}, header)


def _require_unaltered(state: State, tensor: Array | None) -> Array:
    if tensor is None or hashing.content_hash(tensor.tobytes()) != state.hash:
        raise Damaged(f"The tensor of {state} was altered on the way. Fetch it again.")
    return tensor
