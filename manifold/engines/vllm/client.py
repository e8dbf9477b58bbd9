"""The engine's HTTP routes. Every failure comes out as one of Manifold's errors."""

from dataclasses import dataclass
from typing import Any

import httpx

from manifold import validation
from manifold.errors import (
    Incompatible,
    InvalidInput,
    ManifoldError,
    NotFound,
    Unauthorized,
    Unavailable,
)
from manifold.schemas import names

Json = dict[str, Any]

_CONNECT_SECONDS = 10
_SIGNAL_SECONDS = 60


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str
    """What a request calls it."""
    model: str
    """What a store calls it."""
    base: str
    """What its deposits call it. With a LoRA, that is the model underneath."""


class VllmClient:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.url = validation.url(url, "http://127.0.0.1:9000").removesuffix("/v1")
        if "@" in self.url:  # The address goes into receipts and logs.
            raise InvalidInput("Leave the password out of the URL, and set MANIFOLD_ENGINE_KEY.")
        self.headers = validation.bearer_header(api_key)
        self.timeout = httpx.Timeout(timeout, connect=_CONNECT_SECONDS)
        self._http = httpx.Client(headers=self.headers, trust_env=False)
        self._gives_tokens: bool | None = None
        self._borrowed: dict[str, str] = {}

    def close(self) -> None:
        self._http.close()

    def borrow_key(self, authorization: str) -> None:
        """A gateway with no key for the engine asks in its client's name."""
        self._borrowed = {"Authorization": authorization} if authorization.isascii() else {}

    def models(self) -> list[ServedModel]:
        cards = self._call("GET", "/v1/models").get("data")
        try:
            roots = {card["id"]: card.get("root") or card["id"] for card in cards or ()}
            served = [_served(card, roots) for card in cards or ()]
        except (KeyError, TypeError, AttributeError):
            served = []
        if not served:
            raise Unavailable(f"{self.url} lists no model. Check that it is the engine's address.")
        return served

    def gives_tokens(self) -> bool:
        """Whether requests may ask for token ids. No version is reported, but the schema tells."""
        if self._gives_tokens is None:
            self._gives_tokens = b"return_token_ids" in self._send("GET", "/openapi.json").content
        return self._gives_tokens

    def capture_status(self) -> Json:
        """Empty where the engine does not tell, as it may capture without dev mode."""
        return self._optional("GET", "/signals/status") or {}

    def injection_status(self) -> Json:
        return self._optional("GET", "/signals/injection") or {}

    def control(self, settings: dict[str, str]) -> None:
        self._call("POST", "/signals/control", settings)

    def inject(self, fields: Json) -> Json:
        """No fields unmounts."""
        return self._call("POST", "/signals/inject", fields)

    def reset_prefix_cache(self) -> bool:
        response = self._send("POST", "/reset_prefix_cache")
        return response.is_success and _json(response).get("success") is not False

    def complete(self, path: str, body: Json) -> Json:
        return self._call("POST", path, body, self.timeout)

    def unreachable(self, error: httpx.HTTPError) -> Unavailable:
        if isinstance(error, httpx.TimeoutException):
            return Unavailable(
                f"The engine at {self.url} did not answer in time. Check its load, or allow a "
                "longer timeout."
            )
        return Unavailable(
            f"No answer from the engine at {self.url} ({error or type(error).__name__}). Check "
            "that it runs there."
        )

    def _optional(self, method: str, path: str) -> Json | None:
        response = self._send(method, path)
        return None if response.status_code == 404 else self._document(response, path)

    def _call(
        self, method: str, path: str, body: Json | None = None, timeout: httpx.Timeout | None = None
    ) -> Json:
        return self._document(self._send(method, path, body, timeout), path)

    def _send(
        self, method: str, path: str, body: Json | None = None, timeout: httpx.Timeout | None = None
    ) -> httpx.Response:
        timeout = timeout or httpx.Timeout(_SIGNAL_SECONDS, connect=_CONNECT_SECONDS)
        try:
            return self._http.request(
                method, self.url + path, json=body, headers=self._borrowed, timeout=timeout
            )
        except httpx.HTTPError as error:
            raise self.unreachable(error) from error
        except (httpx.InvalidURL, TypeError, ValueError) as error:
            raise InvalidInput(
                f"The request to {self.url} cannot be made ({error}). Check the URL, and that "
                "messages hold only what JSON can."
            ) from None

    def _document(self, response: httpx.Response, path: str) -> Json:
        if not response.is_success:
            raise self._refusal(response, path)
        return _json(response)

    def _refusal(self, response: httpx.Response, path: str) -> ManifoldError:
        status, document = response.status_code, _json(response)
        error = document.get("error")
        said = (error if isinstance(error, dict) else document).get("message")
        said = said or document.get("detail") or error or response.reason_phrase
        told = f"The engine answered {path} with {status}: {validation.quoted(said)}."
        if status in (401, 403):
            return Unauthorized(f"{told} Give its key, as MANIFOLD_ENGINE_KEY or api_key.")
        if status == 404 and path.startswith("/signals"):
            return Incompatible(f"{told} Start the patched vLLM with VLLM_SERVER_DEV_MODE=1.")
        if status == 409:
            return Incompatible(f"{told} Start it with capture on, and with --signal-inject-from.")
        if status == 404:
            return NotFound(f"{told} Check the engine's address and the model's name.")
        return InvalidInput(told) if status < 500 else Unavailable(f"{told} Check its log.")


def _json(response: httpx.Response) -> Json:
    try:
        document = response.json()
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}


def _served(card: Json, roots: dict[str, str]) -> ServedModel:
    root, parent = names.model_string(roots[card["id"]]), card.get("parent")
    if not parent:
        return ServedModel(card["id"], root, root)
    base = str(roots.get(parent, parent))
    adapter = root.rpartition("/")[2]
    return ServedModel(card["id"], f"{names.short_model_name(base)}+{adapter}", base)
