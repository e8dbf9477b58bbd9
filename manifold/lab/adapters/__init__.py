"""Low-rank adapters, fitted in closed form to pairs of activations and mounted for one call.

pairs = adapters.pairs_from_prompts(engine, "train.jsonl", context="Be brief. ", layer=23)
adapter = adapters.fit(store, pairs, "Brief")
adapters.evaluate(store, adapter, engine, behavior="test.jsonl")
store.generate(engine, "Why is the sky blue?", adapter)
"""

from manifold.lab.adapters.collecting import (
    pairs_from_lineage,
    pairs_from_prompts,
    pairs_from_selections,
)
from manifold.lab.adapters.datasets import pairs_from_arrays, read_pairs, write_pairs
from manifold.lab.adapters.evaluation import evaluate, figure
from manifold.lab.adapters.exporting import export
from manifold.lab.adapters.fitting import fit
from manifold.lab.adapters.storage import get, ls, remove

__all__ = [
    "evaluate",
    "export",
    "figure",
    "fit",
    "get",
    "ls",
    "pairs_from_arrays",
    "pairs_from_lineage",
    "pairs_from_prompts",
    "pairs_from_selections",
    "read_pairs",
    "remove",
    "write_pairs",
]
