"""An HTTP client for an engine's routes. Every failure is raised as a ManifoldError."""

import re
from dataclasses import dataclass
from typing import Any

import httpx

from manifold import validation
from manifold.codecs import wire
from manifold.engines.protocol import ModelCard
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
_TRY_AGAIN = (408, 429, 502, 503, 504)
_PROMPT_TOKENS = re.compile(r"^vllm:prompt_tokens_total\{.*\} (\d[\d.]*(?:e\+\d+)?)$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class ServedModel:
    """An entry of `/v1/models`, under each of its names."""

    name: str
    """What a request calls it."""
    model: str
    """What a store calls it."""
    base: str
    """What its deposits call it. With a LoRA, that is the model underneath."""
    owner: str = ""
    """Its `owned_by`, where a server names its own kind."""

    @property
    def is_manifold(self) -> bool:
        """Whether Manifold's own engine server runs it, and so the torch engine."""
        return self.owner == "manifold"


class VllmClient:
    """Calls one engine. Every call blocks."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        address = validation.url(url, "http://127.0.0.1:9000", "MANIFOLD_ENGINE_KEY")
        self.url = address.removesuffix("/v1")
        self.headers = validation.bearer_header(api_key)
        self.timeout = httpx.Timeout(timeout, connect=_CONNECT_SECONDS)
        self._http = httpx.Client(headers=self.headers, trust_env=False)
        self._returns_token_ids: bool | None = None
        self.bos_ids: dict[ServedModel, int | None] = {}
        """Each model's BOS, once it has been found."""
        self._authorization: dict[str, str] = {}

    def close(self) -> None:
        self._http.close()

    def use_authorization(self, authorization: str) -> None:
        """Send this header from here on. A gateway with no key of its own uses its client's."""
        self._authorization = {"Authorization": authorization} if authorization.isascii() else {}

    def models(self) -> list[ServedModel]:
        """List the served models. There is at least one."""
        cards = self._call("GET", "/v1/models").get("data")
        try:
            roots = {card["id"]: card.get("root") or card["id"] for card in cards or ()}
            served = [_served_model(card, roots) for card in cards or ()]
        except (KeyError, TypeError, AttributeError):
            served = []
        if not served:
            raise Unavailable(f"{self.url} lists no model. Check that it is the engine's address.")
        return served

    def description(self) -> wire.Description | None:
        """Return the server's description, or None unless it speaks the per-request protocol.

        Servers answer a route that they lack in many ways, even with a web page.
        """
        response = self._send("GET", wire.DESCRIPTION_ROUTE)
        if response.status_code in (401, *_TRY_AGAIN):
            raise self._error_for(response, wire.DESCRIPTION_ROUTE)
        if not response.is_success or "protocol" not in (document := _json(response)):
            return None
        if document["protocol"] != wire.VERSION:
            raise Incompatible(
                f"{self.url} speaks version {validation.quoted(document['protocol'])} of the "
                f"engine protocol, and this Manifold {wire.VERSION}. Upgrade the older of the two."
            )
        return wire.parse(wire.Description, document, wire.DESCRIPTION_ROUTE)

    def held_result(self, path: str) -> Json:
        """Fetch a result that the server holds, or return `{}` if it has none."""
        response = self._send("GET", path)
        return _json(response) if response.is_success else {}

    def model_card(self, served: ServedModel) -> ModelCard:
        """Describe a model of the patched vLLM, with the number of blocks if it reports that."""
        blocks = self.capture_status().get("num_layers")
        return ModelCard(
            served.model,
            engine=f"vllm at {self.url}",
            blocks=blocks if isinstance(blocks, int) else None,
            tokenizer=names.short_model_name(served.base),
            is_unnamed_adapter=served.model != served.base,
        )

    def returns_token_ids(self, *, fresh: bool = False) -> bool:
        """Return whether requests may ask for token ids, going by the OpenAPI schema.

        The engine reports no version that would tell. The answer is kept until it is asked `fresh`.
        """
        if fresh or self._returns_token_ids is None:
            self._returns_token_ids = (
                b"return_token_ids" in self._send("GET", "/openapi.json").content
            )
        return self._returns_token_ids

    def tokenize(self, served: ServedModel, body: Json) -> list[int]:
        """Return the tokens of a `prompt` or of `messages`, or none if the server gives none."""
        response = self._send("POST", "/tokenize", body | {"model": served.name})
        if response.status_code in _TRY_AGAIN:
            raise self._error_for(response, "/tokenize")
        tokens = _json(response).get("tokens") if response.is_success else None
        return tokens if isinstance(tokens, list) and all(type(t) is int for t in tokens) else []

    def vllm_config(self) -> Json:
        """Return how vLLM was started, or `{}` without dev mode. It may hold the hub's token."""
        config = self._get_if_present("/server_info?config_format=json").get("vllm_config")
        return config if isinstance(config, dict) else {}

    def model_outline(self) -> str:
        """Return the tree of the model's classes, which vLLM's config omits, or else nothing."""
        response = self._send("POST", "/collective_rpc", {"method": "get_model_inspection"})
        return response.text if response.is_success else ""

    def prompt_tokens_read(self) -> int | None:
        """Return how many tokens all of vLLM's prompts have had so far, if its metrics tell."""
        counts = _PROMPT_TOKENS.findall(self._send("GET", "/metrics").text)
        return int(sum(map(float, counts))) if counts else None

    def capture_status(self) -> Json:
        """Return the capture settings, or `{}` without dev mode, where it may still capture."""
        return self._get_if_present("/signals/status")

    def injection_status(self) -> Json:
        """Return the mount and its counter, or `{}` without dev mode."""
        return self._get_if_present("/signals/injection")

    def set_capture(self, settings: dict[str, str]) -> None:
        self._call("POST", "/signals/control", settings)

    def inject(self, fields: Json) -> Json:
        """Mount with these settings, or unmount if there are none."""
        return self._call("POST", "/signals/inject", fields)

    def reset_prefix_cache(self) -> bool:
        """Empty the prefix cache, and return whether the engine says that it did."""
        response = self._send("POST", "/reset_prefix_cache")
        return response.is_success and _json(response).get("success") is not False

    def complete(self, path: str, body: Json) -> Json:
        """Post a completion request, and wait up to `timeout` for its whole reply."""
        return self._call("POST", path, body, self.timeout)

    def unreachable(self, error: httpx.HTTPError) -> Unavailable:
        """Turn a transport error into the error to raise."""
        if isinstance(error, httpx.TimeoutException):
            return Unavailable(
                f"The engine at {self.url} did not answer in time. Check its load, or allow a "
                "longer timeout."
            )
        return Unavailable(
            f"No answer from the engine at {self.url} ({error or type(error).__name__}). Check "
            "that it runs there."
        )

    def _get_if_present(self, path: str) -> Json:
        response = self._send("GET", path)
        return {} if response.status_code == 404 else self._parse(response, path)

    def _call(
        self, method: str, path: str, body: Json | None = None, timeout: httpx.Timeout | None = None
    ) -> Json:
        return self._parse(self._send(method, path, body, timeout), path)

    def _send(
        self, method: str, path: str, body: Json | None = None, timeout: httpx.Timeout | None = None
    ) -> httpx.Response:
        timeout = timeout or httpx.Timeout(_SIGNAL_SECONDS, connect=_CONNECT_SECONDS)
        try:
            return self._http.request(
                method, self.url + path, json=body, headers=self._authorization, timeout=timeout
            )
        except httpx.HTTPError as error:
            raise self.unreachable(error) from error
        except (httpx.InvalidURL, TypeError, ValueError) as error:
            raise InvalidInput(
                f"The request to {self.url} cannot be made ({error}). Check the URL, and that "
                "messages hold only what JSON can."
            ) from None

    def _parse(self, response: httpx.Response, path: str) -> Json:
        if not response.is_success:
            raise self._error_for(response, path)
        return _json(response)

    def _error_for(self, response: httpx.Response, path: str) -> ManifoldError:
        status, document = response.status_code, _json(response)
        error = document.get("error")
        reason = (error if isinstance(error, dict) else document).get("message")
        reason = reason or document.get("detail") or error or response.reason_phrase
        message = f"The engine answered {path} with {status}: {validation.quoted(reason)}."
        if status in (401, 403):
            return Unauthorized(f"{message} Give its key, as MANIFOLD_ENGINE_KEY or api_key.")
        if status == 404 and path.startswith("/signals"):
            return Incompatible(f"{message} Start the patched vLLM with VLLM_SERVER_DEV_MODE=1.")
        if status == 409:
            return Incompatible(
                f"{message} Start it with capture on, and with --signal-inject-from."
            )
        if status == 404:
            return NotFound(f"{message} Check the engine's address and the model's name.")
        return InvalidInput(message) if status < 500 else Unavailable(f"{message} Check its log.")


def _json(response: httpx.Response) -> Json:
    try:
        document = response.json()
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}


def _served_model(card: Json, roots: dict[str, str]) -> ServedModel:
    root, parent = names.model_string(roots[card["id"]]), card.get("parent")
    owner = str(card.get("owned_by"))
    if not parent:
        return ServedModel(card["id"], root, root, owner)
    base = str(roots.get(parent, parent))
    adapter = root.rpartition("/")[2]
    return ServedModel(card["id"], f"{names.short_model_name(base)}+{adapter}", base, owner)
