"""A map in the catalog: its record as JSON, and its arrays as safetensors."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import safetensors.numpy

from manifold.lab.maps.records import Map
from manifold.lab.maps.trial import Weights
from manifold.schemas import hashing
from manifold.schemas.tensors import Array
from manifold.storage import Storage
from manifold.storage.catalog.artifacts import Artifact


@dataclass(frozen=True)
class Content:
    weights: Weights
    taught: Array
    """The hashes of the training sources' tensors, [pairs, 16] bytes."""
    reach: Array
    """[1]: how far the farthest of them lay from their mean."""
    retrieval: Array
    errors: Array


def packed(hashes: Iterable[str]) -> Array:
    return np.frombuffer(bytes.fromhex("".join(hashes)), np.uint8).reshape(-1, 16)


def put(storage: Storage, name: str | None, fields: dict[str, object], content: Content) -> Map:
    """The id is a hash of both, so the same fit again is the same map."""
    arrays = vars(content.weights) | {k: v for k, v in vars(content).items() if k != "weights"}
    data = safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()})
    unnamed = Map.model_validate(fields | {"id": "", "name": None, "fitted_at": 0})
    record = unnamed.model_dump_json(exclude={"id", "name", "fitted_at"})
    map_id = hashing.stream_hash([record.encode(), data])
    with storage.write():
        return described(storage, storage.artifacts.put("map", map_id, name, record, data))


def described(storage: Storage, artifact: Artifact) -> Map:
    """With the names that its models have now."""
    fields = json.loads(artifact.record)
    for side in (fields["source"], fields["target"]):
        side["model"] = storage.models.canonical_name(side["model"])
    moment = datetime.fromtimestamp(artifact.made_at, UTC)
    return Map(id=artifact.id, name=artifact.name, fitted_at=moment, **fields)


def target_as_fitted(artifact: Artifact) -> str:
    """The model string in a mapped State's id, which no renaming may change."""
    return str(json.loads(artifact.record)["target"]["model"])


def content_of(storage: Storage, artifact: Artifact) -> Content:
    arrays = safetensors.numpy.load(storage.artifacts.content(artifact))
    matrix = arrays.pop("matrix").astype(np.float64)
    return Content(Weights(matrix, arrays.pop("source_mean"), arrays.pop("target_mean")), **arrays)
