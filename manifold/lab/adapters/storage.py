"""Keep adapters in the catalog, each with its controls and the keys of its training data."""

import base64
from typing import NamedTuple, get_args

import numpy as np

from manifold import validation
from manifold.backend import LocalBackend
from manifold.codecs import safetensors
from manifold.errors import Conflict, InvalidInput
from manifold.lab.adapters.records import AdapterList, StoredAdapter
from manifold.operations import File, operation
from manifold.schemas import hashing, names, tensors
from manifold.schemas.adapters import Adapter, AdapterArm, AdapterCard, AdapterSite, AdapterWeights
from manifold.schemas.base import parsed
from manifold.schemas.tensors import Array
from manifold.store import BaseStore

AdapterRef = str | AdapterCard
"""An adapter, its name, or 8 or more digits of its id."""

_STORED_ARMS: tuple[AdapterArm, ...] = ("adapter", "offset", "shuffled")
_PARTS = ("down", "up", "offset")
_KEYS = ("keys", "groups", "prompts")


class AdapterArrays(NamedTuple):
    """What is stored of an adapter beside its card.

    `keys`, `groups` and `prompts` identify the training rows, so that no evaluation counts them.
    """

    arms: dict[AdapterArm, AdapterWeights]
    """The weights of the adapter and of its two fitted controls."""
    keys: Array
    groups: Array
    prompts: Array


def ls(store: BaseStore) -> list[AdapterCard]:
    """List a store's adapters.

    Args:
        store: A local or a remote store.

    Returns:
        Each adapter's card, without its weights, oldest first.
    """
    return store.backend.call(list_adapters).adapters


def get(store: BaseStore, ref: AdapterRef) -> Adapter:
    """Load an adapter.

    Args:
        store: A local or a remote store.
        ref: The adapter's name, 8 or more digits of its id, or its card.

    Returns:
        The adapter with its weights. Pass it to `store.generate` as a mount.

    Raises:
        NotFound: The store has no such adapter.
        Conflict: Several ids begin with those digits.
        Damaged: The stored weights do not match their hash.
    """
    card, arrays = load_adapter(store, ref)
    return Adapter(**dict(card), weights=arrays.arms["adapter"])


def remove(store: BaseStore, ref: AdapterRef) -> AdapterCard:
    """Remove an adapter. Its receipts stay, and so do the States that were captured under it.

    Args:
        store: A local or a remote store.
        ref: An adapter, its name, or 8 or more digits of its id.

    Returns:
        The card of the adapter that was removed.

    Raises:
        NotFound: The store has no such adapter.
        Conflict: Several ids begin with those digits.
    """
    return store.backend.call(remove_adapter, _ref_text(ref))


@operation("GET", "/v1/adapters", "lab")
def list_adapters(local: LocalBackend) -> AdapterList:
    """List the adapters, oldest first."""
    found = local.storage.artifacts.all("adapter")
    return AdapterList(adapters=[AdapterCard.model_validate_json(each.record) for each in found])


@operation("GET", "/v1/adapters/{ref}", "lab")
def get_adapter(local: LocalBackend, ref: str) -> StoredAdapter:
    """Get an adapter with its weights. `ref` is a name, or the start of an id."""
    artifact = local.storage.artifacts.find("adapter", ref)
    content = base64.b64encode(local.storage.artifacts.content(artifact)).decode()
    return StoredAdapter(card=AdapterCard.model_validate_json(artifact.record), arrays=content)


@operation("POST", "/v1/adapters", "lab")
def add_adapter(local: LocalBackend, file: File) -> AdapterCard:
    """Keep an adapter that a client has fitted.

    The body is the file of `arrays`, with the card's JSON under `card` in its metadata.
    """
    stored, fitted_on = safetensors.decode(file)
    card = parsed(AdapterCard, fitted_on.pop("card", ""), "The file's `card`")
    _require_whole(card, stored)
    content = safetensors.encode(stored, fitted_on or None)
    record = card.model_dump_json(exclude_computed_fields=True)
    with local.storage.write():
        local.storage.artifacts.put("adapter", card.id, card.name, record, content)
    return card


@operation("DELETE", "/v1/adapters/{ref}", "lab")
def remove_adapter(local: LocalBackend, ref: str) -> AdapterCard:
    """Remove an adapter. Its receipts stay, and so do the States that were captured under it."""
    artifacts = local.storage.artifacts
    with local.storage.write():
        artifacts.remove(artifact := artifacts.find("adapter", ref))
    return AdapterCard.model_validate_json(artifact.record)


def adapter_id(name: str, site: AdapterSite, weights: AdapterWeights) -> str:
    head = f"{name}\0{site.model_dump_json()}".encode()
    parts = (weights.down, weights.up, weights.offset)
    return hashing.stream_hash([head, *(part.tobytes() for part in parts)])


def require_free_name(store: BaseStore, name: str) -> None:
    """Raise Conflict if an adapter has this name. Call it before long work."""
    for card in ls(store):
        if names.name_key(card.name) == names.name_key(name):
            problem = f"The adapter {card} has that name."
            raise Conflict(f"{problem} Choose another, or remove it.", [card.id])


def save_adapter(store: BaseStore, card: AdapterCard, arrays: AdapterArrays) -> Adapter:
    """Store an adapter, and return it as `get` does."""
    stored = {"keys": arrays.keys, "groups": arrays.groups, "prompts": arrays.prompts}
    for arm, weights in arrays.arms.items():
        stored |= {f"{arm}.{part}": array for part, array in weights.arrays().items()}
    notes = {**arrays.arms["adapter"].fitted_on, "card": card.model_dump_json()}
    store.backend.call(add_adapter, safetensors.encode(stored, notes))
    return get(store, card)


def load_adapter(store: BaseStore, ref: AdapterRef) -> tuple[AdapterCard, AdapterArrays]:
    """Load an adapter together with its controls and its training keys."""
    found = store.backend.call(get_adapter, _ref_text(ref))
    stored, fitted_on = safetensors.decode(base64.b64decode(found.arrays))
    arms = {}
    for arm in _STORED_ARMS:
        parts = [stored[f"{arm}.{part}"] for part in _PARTS]
        for part in parts:  # The id stands for them in receipts and in the model's name.
            part.flags.writeable = False
        down, up, offset = parts
        arms[arm] = AdapterWeights(down, up, offset, fitted_on)
    return found.card, AdapterArrays(arms, stored["keys"], stored["groups"], stored["prompts"])


def _require_whole(card: AdapterCard, stored: dict[str, Array]) -> None:
    """Refuse a card and arrays that no fit gives, since they could not be mounted or listed."""
    wanted = {*_KEYS, *(f"{arm}.{part}" for arm in _STORED_ARMS for part in _PARTS)}
    if stored.keys() != wanted:
        raise InvalidInput(f"Give the file exactly these arrays: {', '.join(sorted(wanted))}.")
    inputs, outputs = stored["adapter.down"].shape[-1:], stored["adapter.up"].shape[:1]
    for arm in _STORED_ARMS:
        rank = 0 if arm == "offset" else card.rank
        for part, shape in zip(_PARTS, [(rank, *inputs), (*outputs, rank), outputs], strict=True):
            array = stored[f"{arm}.{part}"]
            if array.shape != shape or array.dtype != np.float32:
                raise InvalidInput(f"Give `{arm}.{part}` as {list(shape)} of float32.")
            tensors.require_finite(np.atleast_2d(array))
    if any(stored[key].ndim != 1 or stored[key].dtype != np.int64 for key in _KEYS):
        raise InvalidInput(f"Give each of {', '.join(_KEYS)} as a vector of int64.")
    if [each.arm for each in card.held_out.error] != list(get_args(AdapterArm)):
        raise InvalidInput("The card lacks an arm's held-out error. Fit the adapter again.")
    parsed(AdapterCard, card.model_dump_json(), "The card")  # A NaN is written as null.
    down, up, offset = (stored[f"adapter.{part}"] for part in _PARTS)
    if card.id != adapter_id(card.name, card.site, AdapterWeights(down, up, offset)):
        raise InvalidInput("The card's id is not of its name, site and weights. Send it again.")


def _ref_text(ref: AdapterRef) -> str:
    return ref.id if isinstance(ref, AdapterCard) else validation.label(ref, "An adapter")
