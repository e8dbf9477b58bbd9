"""A store and retrieval service for transformer residual-stream activations.

    store = manifold.open("lab")
    store.ingest("signals/")
    for hit in store.neighbors("Manifold Ghost"):
        print(hit.state, hit.score, hit.percentile)

Whatever is not named in `__all__` is private.
"""

import importlib
from typing import TYPE_CHECKING

from manifold.errors import (
    Conflict,
    Damaged,
    Forbidden,
    Incompatible,
    InvalidInput,
    ManifoldError,
    NoAncestry,
    NotFound,
    TooLarge,
    Unauthorized,
    Unavailable,
    Unverified,
)

if TYPE_CHECKING:
    from manifold.api.client import RemoteStore, connect
    from manifold.codecs import u24
    from manifold.engines.torch import TorchEngine
    from manifold.engines.vllm.engine import VllmEngine
    from manifold.lab import adapters, experiments, geometry, maps
    from manifold.propositions.extractor import extract_propositions
    from manifold.schemas.checkpoints import Checkpoint
    from manifold.schemas.exports import Exported
    from manifold.schemas.ingest import IngestReport
    from manifold.schemas.lineage import Edge, Walk
    from manifold.schemas.merge import MergeReport
    from manifold.schemas.mounts import Mount, Receipt
    from manifold.schemas.recall import MountPlan, Offer, TextHit
    from manifold.schemas.recipes import Derived
    from manifold.schemas.runs import Run
    from manifold.schemas.search import Comparison, Hit, Hits, Pair
    from manifold.schemas.states import Model, State
    from manifold.schemas.turns import Conversation, Proposition, Turn
    from manifold.shards.store import open_sharded
    from manifold.store import Store, open

__version__ = "0.2.0"

__all__ = [
    "Checkpoint",
    "Comparison",
    "Conflict",
    "Conversation",
    "Damaged",
    "Derived",
    "Edge",
    "Exported",
    "Forbidden",
    "Hit",
    "Hits",
    "Incompatible",
    "IngestReport",
    "InvalidInput",
    "ManifoldError",
    "MergeReport",
    "Model",
    "Mount",
    "MountPlan",
    "NoAncestry",
    "NotFound",
    "Offer",
    "Pair",
    "Proposition",
    "Receipt",
    "RemoteStore",
    "Run",
    "State",
    "Store",
    "TextHit",
    "TooLarge",
    "TorchEngine",
    "Turn",
    "Unauthorized",
    "Unavailable",
    "Unverified",
    "VllmEngine",
    "Walk",
    "adapters",
    "connect",
    "experiments",
    "extract_propositions",
    "geometry",
    "maps",
    "open",
    "open_sharded",
    "u24",
]

# Imported on first use, so that `manifold --help` does not wait for numpy or a server.
_MODULES = {
    "adapters": "lab.adapters",
    "experiments": "lab.experiments",
    "geometry": "lab.geometry",
    "maps": "lab.maps",
    "u24": "codecs.u24",
}
_HOMES = {
    "api.client": ("RemoteStore", "connect"),
    "engines.torch": ("TorchEngine",),
    "engines.vllm.engine": ("VllmEngine",),
    "propositions.extractor": ("extract_propositions",),
    "schemas.checkpoints": ("Checkpoint",),
    "schemas.exports": ("Exported",),
    "schemas.ingest": ("IngestReport",),
    "schemas.lineage": ("Edge", "Walk"),
    "schemas.merge": ("MergeReport",),
    "schemas.mounts": ("Mount", "Receipt"),
    "schemas.recall": ("MountPlan", "Offer", "TextHit"),
    "schemas.recipes": ("Derived",),
    "schemas.runs": ("Run",),
    "schemas.search": ("Comparison", "Hit", "Hits", "Pair"),
    "schemas.states": ("Model", "State"),
    "schemas.turns": ("Conversation", "Proposition", "Turn"),
    "shards.store": ("open_sharded",),
    "store": ("Store", "open"),
}

if not TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"manifold.{_MODULES[name]}")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"manifold.{home}"), name)
        raise AttributeError(f"module 'manifold' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
