"""Fewer rows of a trace. No way of choosing knows the target."""

import numpy as np

from manifold.lab.experiments import controls
from manifold.schemas.errors import InvalidInput
from manifold.schemas.experiments import RowChoice
from manifold.schemas.states import State
from manifold.schemas.tensors import Array
from manifold.store import Store

_CUE_REACH = 6


def fewer(store: Store, trace: State, keep: float, choose: RowChoice, cue: list[int]) -> State:
    """At most the share `keep` of its rows, in order, and at least two.

    The first row always stays, and counts. It is the attention sink, without which the model
    attends to nothing sensibly.
    """
    count = max(2, int(keep * trace.rows)) - 1
    later = trace.tensor[1:].astype(np.float64)
    if choose == "pool":
        pooled = [part.mean(axis=0) for part in np.array_split(later, count)]
        tensor = np.stack([trace.tensor[0].astype(np.float64), *pooled]).astype(np.float32)
        return controls.made_from(store, trace, tensor, "pooled")
    if choose == "even":
        chosen = np.linspace(len(later) - 1, 0, count, endpoint=False).round().astype(int)
    else:
        chosen = np.argsort(_merit(trace, later, choose, cue), kind="stable")[-count:]
    return store.derive.slice(trace, [0, *(1 + np.unique(chosen)).tolist()])


def _merit(trace: State, later: Array, choose: RowChoice, cue: list[int]) -> Array:
    if choose == "last":
        return np.arange(len(later))
    if choose == "outlying":
        return np.asarray(np.linalg.norm(later - later.mean(axis=0), axis=1))
    if trace.token_ids is None:
        raise InvalidInput(f"{trace} has no token ids, which `{choose}` needs. Choose otherwise.")
    rarity = np.log1p(trace.token_ids)  # A BPE vocabulary lists its commonest tokens first.
    if choose == "rare":
        return np.asarray(rarity[1:])
    cues = np.where(np.isin(trace.token_ids, cue), rarity**2, 0)
    return np.convolve(cues, np.ones(_CUE_REACH))[1 : trace.rows]
