"""The client's side of a request. A refusal is raised as the error that the server raised."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import quote, urlencode, urlsplit

import urllib3
from pydantic import BaseModel, ValidationError

from manifold import limits, validation
from manifold.codecs import safetensors, sigcap
from manifold.errors import Damaged, TooLarge, Unavailable, error_class
from manifold.schemas import hashing
from manifold.schemas.responses import ErrorResponse
from manifold.schemas.states import Payload, Ref, State, ref_text
from manifold.schemas.tensors import Array

Document = TypeVar("Document", bound=BaseModel)

_CONNECTIONS_KEPT = 16


def state_path(ref: Ref, suffix: str = "") -> str:
    # Dots are escaped too, or a ref of ".." would be read as a step up the path.
    return f"/v1/states/{quote(ref_text(ref), safe='').replace('.', '%2E')}{suffix}"


class Transport:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.url = validation.url(url, "http://127.0.0.1:8750")
        self._headers = validation.bearer_header(api_key)
        self._timeout = urllib3.Timeout(connect=10, read=timeout)
        self._pool: urllib3.HTTPConnectionPool | None = None
        self._prefix = urlsplit(self.url).path

    def close(self) -> None:
        """As with a local store, a later call opens what it needs again."""
        if (pool := self._pool) is not None:
            self._pool = None
            pool.close()

    def call(
        self,
        document: type[Document],
        method: str,
        path: str,
        query: BaseModel | Mapping[str, Any] | None = None,
        send: BaseModel | bytes | None = None,
    ) -> Document:
        content = self._request(method, path, query, send)
        try:
            return document.model_validate_json(content, context=self._load)
        except ValidationError:
            raise Unavailable(f"{self.url} does not answer as Manifold. Check the URL.") from None

    def _request(
        self,
        method: str,
        path: str,
        query: BaseModel | Mapping[str, Any] | None = None,
        send: BaseModel | bytes | None = None,
    ) -> bytes:
        content = send.model_dump_json().encode() if isinstance(send, BaseModel) else send
        if content and len(content) > limits.BODY_BYTES:
            raise TooLarge(f"One request may carry {limits.BODY_BYTES:,} bytes. Send it in parts.")
        given = {name: value for name, value in dict(query or {}).items() if value is not None}
        target = f"{self._prefix}{path}?{urlencode(given, doseq=True, errors='replace')}"
        kind = {"Content-Type": "application/json"} if isinstance(send, BaseModel) else {}
        try:
            # urllib3, because httpx takes as long over one request as the server over a search.
            pool = self._pool = self._pool or urllib3.connection_from_url(
                self.url, maxsize=_CONNECTIONS_KEPT, retries=False, timeout=self._timeout
            )
            response = pool.urlopen(method, target, content, self._headers | kind, redirect=False)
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

    def tensors(self, states: Sequence[State]) -> list[Array]:
        query = {"id": [state.id for state in states]}
        found, _ = safetensors.decode(self._request("GET", "/v1/tensors", query))
        return [_unaltered(state, found.get(state.id)) for state in states]

    def deposit(self, state: State) -> tuple[bytes, Payload]:
        """The State's sigcap file, and what it holds."""
        data = self._request("GET", state_path(state, "/tensor"))
        draft = sigcap.drafts(sigcap.decode(data), model=state.model, layer=None, source=None)[0]
        _unaltered(state, draft.payload.tensor)
        return data, draft.payload

    def _load(self, state: State) -> Payload:
        return self.deposit(state)[1]


def _unaltered(state: State, tensor: Array | None) -> Array:
    if tensor is None or hashing.content_hash(tensor.tobytes()) != state.hash:
        raise Damaged(f"The tensor of {state} was altered on the way. Fetch it again.")
    return tensor
