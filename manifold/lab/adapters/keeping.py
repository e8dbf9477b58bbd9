"""Adapters in the catalog, each with its controls and a trace of what it was fitted on."""

from dataclasses import asdict
from typing import NamedTuple, get_args

from manifold.codecs import safetensors
from manifold.lab.local import storage_of
from manifold.schemas import hashing
from manifold.schemas.adapters import Adapter, AdapterArm, AdapterCard, AdapterSite, AdapterWeights
from manifold.schemas.tensors import Array
from manifold.store import Store

Which = str | AdapterCard
"""An adapter, its name, or 8 or more digits of its id."""


class Kept(NamedTuple):
    arms: dict[AdapterArm, AdapterWeights]
    keys: Array
    groups: Array
    prompts: Array
    """These, the groups and the keys are the training part's, so that no evaluation counts it."""


def id_of(name: str, site: AdapterSite, weights: AdapterWeights) -> str:
    parts = (weights.down, weights.up, weights.offset)
    head = f"{name}\0{site.model_dump_json()}".encode()
    return hashing.stream_hash([head, *(part.tobytes() for part in parts)])


def put(store: Store, card: AdapterCard, kept: Kept) -> Adapter:
    arrays = {"keys": kept.keys, "groups": kept.groups, "prompts": kept.prompts}
    for arm, weights in kept.arms.items():
        arrays |= {f"{arm}.{part}": array for part, array in asdict(weights).items()}
    storage, content = storage_of(store), safetensors.encode(arrays)
    with storage.write():
        storage.artifacts.put("adapter", card.id, card.name, card.model_dump_json(), content)
    return get(store, card)


def load(store: Store, ref: Which) -> tuple[AdapterCard, Kept]:
    artifacts = storage_of(store).artifacts
    found = artifacts.find("adapter", _ref(ref))
    arrays, _ = safetensors.decode(artifacts.content(found))
    arms: dict[AdapterArm, AdapterWeights] = {
        arm: AdapterWeights(*(arrays[f"{arm}.{part}"] for part in ("down", "up", "offset")))
        for arm in get_args(AdapterArm)
        if arm != "untouched"
    }
    for weights in arms.values():  # The id stands for them in receipts and in the model's name.
        for part in (weights.down, weights.up, weights.offset):
            part.flags.writeable = False
    card = AdapterCard.model_validate_json(found.record)
    return card, Kept(arms, arrays["keys"], arrays["groups"], arrays.get("prompts", arrays["keys"]))


def get(store: Store, ref: Which) -> Adapter:
    """The adapter with this name, or whose id begins so. `store.generate` mounts it."""
    card, kept = load(store, ref)
    return Adapter(**dict(card), weights=kept.arms["adapter"])


def ls(store: Store) -> list[AdapterCard]:
    """Every adapter of the store, oldest first."""
    found = storage_of(store).artifacts.all("adapter")
    return [AdapterCard.model_validate_json(each.record) for each in found]


def remove(store: Store, ref: Which) -> AdapterCard:
    """Its receipts stay, and so do the States that were captured under it."""
    storage = storage_of(store)
    with storage.write():
        storage.artifacts.remove(found := storage.artifacts.find("adapter", _ref(ref)))
    return AdapterCard.model_validate_json(found.record)


def _ref(ref: Which) -> str:
    return ref.id if isinstance(ref, AdapterCard) else ref
