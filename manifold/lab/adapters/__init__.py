"""`manifold.adapters`: from pairs of activations to a small change that mounts and unmounts.

transitions, teaching, reading   pairs from States, from prompts (`items`), and from files
fitting                          the split, the closed form (`solving`), and the catalog (`keeping`)
evaluation                       the adapter beside its controls (`judging`, `drawing`)
exporting                        a LoRA, or the matrices
"""

from manifold.lab.adapters.datasets import write_pairs
from manifold.lab.adapters.evaluation import evaluate
from manifold.lab.adapters.exporting import export
from manifold.lab.adapters.fitting import fit
from manifold.lab.adapters.keeping import get, ls, remove
from manifold.lab.adapters.plots import figure
from manifold.lab.adapters.reading import pairs_from_arrays, read_pairs
from manifold.lab.adapters.teaching import pairs_from_prompts
from manifold.lab.adapters.transitions import pairs_from_lineage, pairs_from_selections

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
