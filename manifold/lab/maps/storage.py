"""Keep maps in the catalog: the record as JSON, and the arrays as safetensors."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import safetensors.numpy

from manifold import validation
from manifold.backend import LocalBackend
from manifold.lab.maps.records import Map, MapList, why_not_accepted
from manifold.lab.maps.regression import MapWeights
from manifold.operations import operation
from manifold.schemas import hashing
from manifold.schemas.tensors import Array
from manifold.storage import Storage
from manifold.storage.catalog.artifacts import Artifact
from manifold.store import BaseStore


@dataclass(frozen=True)
class MapArrays:
    """What is stored of a map beside its record."""

    weights: MapWeights
    training_hashes: Array
    """[training pairs, 16] bytes: the hash of each training source's tensor."""
    training_radius: Array
    """[1]: how far the farthest training source lay from their mean."""
    retrieval: Array
    errors: Array
    """This and `retrieval` are the curves of `ScoredFit`, for the figure."""


def ls(store: BaseStore) -> list[Map]:
    """List a store's maps.

    Args:
        store: A local or a remote store.

    Returns:
        Every map, accepted or not, oldest first.
    """
    return store.backend.call(list_maps).maps


def get(store: BaseStore, ref: str) -> Map:
    """Look up a map.

    Args:
        store: A local or a remote store.
        ref: The map's name, or 8 or more digits of its id.

    Returns:
        The map, with the result of its held-out test.

    Raises:
        NotFound: The store has no such map.
        Conflict: Several ids begin with those digits.
    """
    return store.backend.call(get_map, map_ref(ref))


def remove(store: BaseStore, ref: str | Map) -> Map:
    """Remove a map. The States that it made stay.

    Args:
        store: A local or a remote store.
        ref: A map, its name, or 8 or more digits of its id.

    Returns:
        The map that was removed.

    Raises:
        NotFound: The store has no such map.
        Conflict: Several ids begin with those digits.
    """
    return store.backend.call(remove_map, map_ref(ref))


@operation("GET", "/v1/maps", "lab")
def list_maps(local: LocalBackend) -> MapList:
    """List the maps, accepted or not, oldest first."""
    storage = local.storage
    with storage.read():
        return MapList(maps=[read_record(storage, each) for each in storage.artifacts.all("map")])


@operation("GET", "/v1/maps/{ref}", "lab")
def get_map(local: LocalBackend, ref: str) -> Map:
    """Get a map's record. `ref` is a name, or the start of an id."""
    return read_record(local.storage, local.storage.artifacts.find("map", ref))


@operation("DELETE", "/v1/maps/{ref}", "lab")
def remove_map(local: LocalBackend, ref: str) -> Map:
    """Remove a map. The States that it made stay."""
    storage = local.storage
    with storage.write():
        storage.artifacts.remove(artifact := storage.artifacts.find("map", ref))
        return read_record(storage, artifact)


def map_ref(ref: str | Map) -> str:
    return ref.id if isinstance(ref, Map) else validation.label(ref, "A map")


def save_map(storage: Storage, fitted: Map, arrays: MapArrays) -> Map:
    """Store a map, and return it with its id and time.

    The id is a hash of the record and the arrays, so the same fit again is the same map.
    """
    stored = vars(arrays.weights) | {
        "taught": arrays.training_hashes,
        "reach": arrays.training_radius,
        "retrieval": arrays.retrieval,
        "errors": arrays.errors,
    }
    data = safetensors.numpy.save({key: np.ascontiguousarray(each) for key, each in stored.items()})
    record = fitted.model_dump_json(exclude={"id", "name", "fitted_at", "findings"})
    map_id = hashing.stream_hash([record.encode(), data])
    with storage.write():
        return read_record(storage, storage.artifacts.put("map", map_id, fitted.name, record, data))


def read_record(storage: Storage, artifact: Artifact) -> Map:
    """Parse a map's record, with the current names of its models and today's wording."""
    fields = json.loads(artifact.record)
    for side in (fields["source"], fields["target"]):
        side["model"] = storage.models.canonical_name(side["model"])
    fitted_at = datetime.fromtimestamp(artifact.made_at, UTC)
    stored = Map(id=artifact.id, name=artifact.name, fitted_at=fitted_at, **fields)
    why_not = why_not_accepted(stored.mean, stored.shuffled, stored.level)
    return stored.model_copy(update={"why_not": why_not})


def read_arrays(storage: Storage, artifact: Artifact) -> MapArrays:
    stored = safetensors.numpy.load(storage.artifacts.content(artifact))
    matrix = stored["matrix"].astype(np.float64)
    return MapArrays(
        weights=MapWeights(matrix, stored["source_mean"], stored["target_mean"]),
        training_hashes=stored["taught"],
        training_radius=stored["reach"],
        retrieval=stored["retrieval"],
        errors=stored["errors"],
    )


def original_target_model(artifact: Artifact) -> str:
    """Return the target model's name at the time of the fit.

    A mapped State's id depends on it, and must not change if the model is renamed.
    """
    return str(json.loads(artifact.record)["target"]["model"])


def pack_hashes(hashes: Iterable[str]) -> Array:
    """Turn hexadecimal tensor hashes into rows of 16 bytes."""
    return np.frombuffer(bytes.fromhex("".join(hashes)), np.uint8).reshape(-1, 16)
