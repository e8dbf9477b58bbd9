"""sigcap-v1: the safetensors deposit that the patched vLLM writes for each request.

`residual` holds the rows and `residual.index` their (token, layer). Layers are numbered as
Manifold numbers them, except that -1 means unknown here. Files that Manifold writes carry the
rest of the id's inputs in `manifold.*` metadata, so that they ingest as the same State, and
its name, text, typed metadata, source file, root status and parents.
"""

import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, cast

import numpy as np
from pydantic_core import from_json

from manifold import limits, validation
from manifold.codecs import safetensors
from manifold.errors import InvalidInput, TooLarge
from manifold.schemas import hashing, tensors, uncertainty
from manifold.schemas.exports import ExportedLineage
from manifold.schemas.literals import Policy, Site, Uncertainty
from manifold.schemas.metadata import Metadata, as_text
from manifold.schemas.metadata import from_json as parse_metadata
from manifold.schemas.states import Payload, State, StateDraft
from manifold.schemas.tensors import Array

FORMAT = "sigcap-v1"

_UNKNOWN_LAYER = -1
_HIGHEST_TOKEN = 2**31 - 1
_LOWEST_INDEX = np.array([-_HIGHEST_TOKEN, _UNKNOWN_LAYER])
_HIGHEST_INDEX = np.array([_HIGHEST_TOKEN, limits.LAYER])
_ONLY_ROW = np.arange(1)
_INDEX_ROW_BYTES = 8
_EXACT_IN_FLOAT32 = 2**24
_BY_ROW = ("residual", "residual.index", "manifold.token_ids")
_KEPT = {*_BY_ROW, "logit", "logit.index"}
_POLICIES: dict[str, Policy] = {
    "last": "last",
    "first": "first",
    "mean": "mean",
    "all": "all",
    "built": "derived",
}
_JSON_FIELDS = {"parents", "gaps", "scopes"}
_UNSAFE_IN_A_NAME = re.compile(r"[^A-Za-z0-9._-]")
_FILE_NAME = re.compile(r"(?:\d{8}T\d{6}\.\d{3}-)?(.+)\.safetensors")


@dataclass(frozen=True, slots=True)
class Deposit:
    """A parsed deposit file."""

    tensors: dict[str, Array]
    metadata: dict[str, str]
    origin: str
    """The request id, or a hash of the file if it has none."""

    @property
    def model(self) -> str | None:
        return self.metadata.get("model", "").strip() or None

    @property
    def other_signals(self) -> list[str]:
        """The names of the signals that no State keeps, as the tier `full_raw` has them."""
        if self.tensors.keys() <= _KEPT:
            return []
        return sorted({name.removesuffix(".index") for name in self.tensors} - {*_BY_ROW, "logit"})

    @property
    def has_states(self) -> bool:
        """Whether it holds a residual. The tiers `logit` and `layer_stats` are valid without."""
        return "residual" in self.tensors and len(self.tensors["residual"].shape) > 0


def is_deposit(header: dict[str, Any]) -> bool:
    """Whether a safetensors header is that of a deposit."""
    metadata = header.get("__metadata__")
    stated = metadata.get("format") if isinstance(metadata, dict) else None
    return "residual" in header or str(stated).startswith("sigcap")


def is_export(header: bytes) -> bool:
    """Whether a deposit's header says that Manifold exported it."""
    return b'"manifold.id":' in header


def decode(data: bytes) -> Deposit:
    """Parse a deposit. A later version of the format is refused."""
    # Any number of rows is safe if the file is large enough to hold their index.
    max_rows = max(limits.ROWS, len(data) // _INDEX_ROW_BYTES)
    found, metadata = safetensors.decode_alike(data, max_rows)
    stated = metadata.get("format", FORMAT)
    if stated.startswith("sigcap") and stated != FORMAT:
        raise InvalidInput(
            f"Its format is {validation.quoted(stated)}, and this Manifold reads {FORMAT}. "
            "Upgrade Manifold."
        )
    if origin := metadata.get("manifold.origin"):  # It may hold an array's key, so it can be long.
        return Deposit(found, metadata, validation.text(origin, "Its origin", limits.TEXT_LENGTH))
    origin = metadata.get("request_id") or f"content:{hashing.content_hash(data)}"
    return Deposit(found, metadata, validation.label(origin, "Its request id"))


def drafts(
    deposit: Deposit, *, model: str, layer: int | None, source: str | None
) -> list[StateDraft]:
    """Make a draft for each layer of a deposit.

    `model`, `layer` and `source`, the file's name, are used only where the deposit does not give
    them.
    """
    metadata = deposit.metadata
    residual = tensors.as_matrix(deposit.tensors["residual"])
    policy = _policy(metadata)
    positions, rows_by_layer = _read_index(deposit, len(residual))
    token_ids = _token_ids(deposit, len(residual))
    created_at = _created_at(metadata.get("created_at"))
    stated_site = metadata.get("manifold.site")
    site: Site = validation.one_of(stated_site, Site, "site") if stated_site else "residual"

    stated_source = metadata.get("manifold.source", "")
    validation.text(stated_source, "Its source", limits.TEXT_LENGTH)
    if (text := metadata.get("manifold.text")) is not None:
        validation.text(text, "Its text", limits.TEXT_LENGTH)

    result = []
    for recorded, rows in rows_by_layer.items():
        whole = len(rows) == len(residual)
        tensor = residual if whole else residual[rows]
        if policy != "all" and len(tensor) > 1:
            raise InvalidInput(
                f"It has {len(tensor)} rows at one layer, but its policy {policy!r} means one. "
                "If it is a trace, set token_reduce to 'all'; if the rows are layers, add "
                "residual.index."
            )
        payload = Payload(
            tensor,
            origin=deposit.origin,
            source_model=deposit.model or model,
            metadata=_own_metadata(metadata),
            positions=positions if whole or positions is None else positions[rows],
            logits=deposit.tensors.get("logit"),
            logit_positions=deposit.tensors.get("logit.index"),
            token_ids=None if token_ids is None else token_ids[rows],
            text=text,
        )
        result.append(
            StateDraft(
                payload,
                layer=_layer(recorded, layer, metadata),
                policy=policy,
                site=site,
                created_at=created_at,
                request_id=_optional_label(metadata, "request_id"),
                session=_optional_label(metadata, "session"),
                tier=_optional_label(metadata, "tier"),
                truncated=metadata.get("truncated", "").lower() == "true",
                source=stated_source or source,
            )
        )
    return result


def split_by_layer(deposit: Deposit) -> Iterator[bytes]:
    """Yield a file for each layer, which gives the same State as the whole deposit does.

    The deepest comes first, since a name that waits for the deposit goes to the first to arrive.
    """
    count = len(tensors.as_matrix(deposit.tensors["residual"]))
    _token_ids(deposit, count)
    metadata = deposit.metadata | {
        "manifold.origin": deposit.origin,
        "manifold.metadata": json.dumps(_own_metadata(deposit.metadata)),
    }
    found = deposit.tensors | {"residual": tensors.as_matrix(deposit.tensors["residual"])}
    shared = {name: np.empty(0, np.float32) for name in deposit.other_signals}  # To be reported.
    shared |= {name: found[name] for name in found.keys() & {"logit", "logit.index"}}
    for rows in reversed(_read_index(deposit, count)[1].values()):
        own = {name: found[name][rows] for name in _BY_ROW if name in found}
        yield safetensors.encode(own | shared, metadata)


def with_verdict(data: bytes, tokens: int, *, is_cut: bool) -> tuple[bytes, Uncertainty | None]:
    """Compare a deposit of the patched vLLM with its reply, and note in it what is uncertain.

    The reply has so many `tokens`, and `is_cut` if its limit ended it. The States' ids stay the
    same. Any other file comes back as it is, a broken one too, for ingest to report.
    """
    try:
        deposit = decode(data)
        if deposit.metadata.get("engine") != "vllm" or not deposit.has_states:
            return data, None
        policy, rows = _policy(deposit.metadata), tensors.as_matrix(deposit.tensors["residual"])
        positions, rows_by_layer = _read_index(deposit, len(rows))
    except InvalidInput:
        return data, None
    if positions is not None:
        positions = positions[next(iter(rows_by_layer.values()))]
    found = uncertainty.beside_reply(policy, deposit.metadata, positions, tokens, is_cut=is_cut)
    noted = deposit.metadata | {uncertainty.KEY: found or "none"}
    return safetensors.encode(deposit.tensors, noted), found


def _created_at(stated: str | None) -> float:
    if not stated:
        return time.time()
    try:
        return validation.unix_seconds(float(stated), "Its created_at")
    except ValueError:
        return validation.unix_seconds(stated, "Its created_at")


def _optional_label(metadata: dict[str, str], key: str) -> str | None:
    value = metadata.get(key, "")
    return validation.label(value, f"Its {key}") if value.strip() else None


def _own_metadata(metadata: dict[str, str]) -> Metadata:
    """Return the State's own metadata, which an export keeps in `manifold.metadata`."""
    if "manifold.metadata" not in metadata:
        return cast(Metadata, metadata)
    return parse_metadata(metadata["manifold.metadata"], "Its manifold.metadata")


def _policy(metadata: dict[str, str]) -> Policy:
    if "manifold.policy" in metadata:
        policy: Policy = validation.one_of(metadata["manifold.policy"], Policy, "policy")
        return policy
    stated = metadata.get("token_reduce")
    if stated and stated not in _POLICIES:
        raise InvalidInput(
            f"Its token_reduce is {validation.quoted(stated)}, which is none of "
            f"{', '.join(_POLICIES)}. Upgrade Manifold, or correct the file."
        )
    return _POLICIES[stated] if stated else "unspecified"


def _read_index(deposit: Deposit, rows: int) -> tuple[Array | None, dict[int, Array]]:
    """Return each row's token, and each layer's rows in file order. (token, layer) may repeat."""
    index = deposit.tensors.get("residual.index")
    if index is None:
        return None, {_UNKNOWN_LAYER: np.arange(rows)}
    if index.shape != (rows, 2):
        raise InvalidInput(
            f"Its residual.index is {list(index.shape)}, but {rows} rows need [{rows}, 2]. "
            "Check the program that wrote it."
        )
    counted = deposit.metadata.get("manifold.positions") == "counted"
    if rows == 1:  # As in most deposits. Python checks two numbers ten times faster than numpy.
        ((token, layer),) = index.tolist()
        is_in_range = abs(token) <= _HIGHEST_TOKEN and _UNKNOWN_LAYER <= layer <= limits.LAYER
        if is_in_range and token % 1 == layer % 1 == 0:
            return None if counted else np.array([token], np.int32), {int(layer): _ONLY_ROW}
    with np.errstate(invalid="ignore"):
        index = index.astype(np.float64)
        is_valid = (index == np.floor(index)) & (index >= _LOWEST_INDEX) & (index <= _HIGHEST_INDEX)
    if not is_valid.all():
        row = int(is_valid.all(axis=1).argmin())
        raise InvalidInput(
            f"Row {row} of its residual.index is {tuple(index[row].tolist())}, which is not a "
            "token and a layer. Check the program that wrote it."
        )
    tokens, layers = (index[:, column].astype(np.int32) for column in (0, 1))
    return None if counted else tokens, _rows_by_layer(layers)


def _rows_by_layer(layers: Array) -> dict[int, Array]:
    order = np.argsort(layers, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(layers[order])) + 1)
    return {int(layers[rows[0]]): rows for rows in groups}


def _token_ids(deposit: Deposit, rows: int) -> Array | None:
    found = deposit.tensors.get("manifold.token_ids")
    if found is not None and (found.shape != (rows,) or found.dtype != np.int32):
        raise InvalidInput("Its manifold.token_ids do not fit its rows. Export the State again.")
    return found


def _layer(recorded: int, given: int | None, metadata: dict[str, str]) -> int:
    if recorded == _UNKNOWN_LAYER and metadata.get("manifold.layer") != "-1":
        if given is None:
            raise InvalidInput("It does not say which layer it is from. Give --layer.")
        return given
    if given is not None and given != recorded:
        raise InvalidInput(
            f"It holds layer {recorded}, but --layer says {given}. --layer only fills in a "
            "missing layer, so leave it out for this file."
        )
    return recorded


def exported_lineage(deposit: Deposit) -> ExportedLineage | None:
    """Return the name and lineage that an exporting store wrote into the file, if any."""
    if "manifold.id" not in deposit.metadata:  # As in every file of an engine's.
        return None
    stated = {
        name: deposit.metadata.get(f"manifold.{name}") for name in ExportedLineage.model_fields
    }
    fields: dict[str, object] = {name: text for name, text in stated.items() if text}
    if fields.keys() <= {"id"}:
        return None
    try:
        for name in fields.keys() & _JSON_FIELDS:
            fields[name] = from_json(deposit.metadata[f"manifold.{name}"])
        return ExportedLineage.model_validate(fields)
    except ValueError:
        raise InvalidInput(
            "The name or lineage in its manifold.* metadata is broken. Export the State again."
        ) from None


def encode(state: State, payload: Payload, lineage: ExportedLineage | None = None) -> bytes:
    """Serialise one State as a deposit, which the engine also accepts as a mount's `source`."""
    metadata = {
        "tier": "residual_raw",
        "token_reduce": state.policy if state.policy in _POLICIES else "built",
        "created_at": f"{state.created_at.timestamp():.6f}",
        **{k: as_text(v) for k, v in payload.metadata.items() if not k.startswith("manifold.")},
        "format": FORMAT,
        "request_id": state.request_id or "",
        "session": state.session or "",
        "truncated": str(state.truncated).lower(),
        "model": payload.source_model,
        "manifold.metadata": json.dumps(payload.metadata),
        "manifold.positions": "counted" if payload.positions is None else "recorded",
        "manifold.id": state.id,
        "manifold.origin": payload.origin,
        "manifold.policy": state.policy,
        "manifold.site": state.site,
        "manifold.layer": str(state.layer),
        "manifold.source": state.source or "",
    }
    if payload.text is not None:
        metadata["manifold.text"] = payload.text
    for name, value in lineage or ():
        if value:
            metadata[f"manifold.{name}"] = json.dumps(value) if name in _JSON_FIELDS else value
    positions = np.arange(state.rows) if payload.positions is None else payload.positions
    index = np.column_stack([positions, np.full(state.rows, state.layer)])
    index = index.astype(np.float32 if np.abs(index).max() <= _EXACT_IN_FLOAT32 else np.float64)
    content = {
        "residual": payload.tensor,
        "residual.index": index,
        "logit": payload.logits,
        "logit.index": payload.logit_positions,
        "manifold.token_ids": payload.token_ids,
    }
    present = {name: tensor for name, tensor in content.items() if tensor is not None}
    try:
        return safetensors.encode(present, metadata)
    except TooLarge as error:
        raise TooLarge(f"{state} does not fit a sigcap file. {error} Export a table.") from None


def deposit_file_name(request_id: str, began: datetime) -> str:
    """Name a deposit as the engine does: the time at which its request began, then its id."""
    stamp = f"{began:%Y%m%dT%H%M%S}.{began.microsecond // 1000:03}"
    return f"{stamp}-{sanitize_request_id(request_id)}.safetensors"


def sanitize_request_id(request_id: str) -> str:
    """Spell a request id as the engine does in a file name: safe characters, at most 180."""
    return _UNSAFE_IN_A_NAME.sub("_", request_id)[:180]


def request_id_from_file_name(file_name: str) -> str | None:
    """Return the request id in a deposit's file name, with or without a time before it."""
    match = _FILE_NAME.fullmatch(file_name)
    return match[1] if match else None
