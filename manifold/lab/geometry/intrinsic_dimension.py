"""Local intrinsic dimension, by Levina and Bickel's maximum-likelihood estimate."""

from collections.abc import Sequence

import numpy as np

from manifold import limits, validation
from manifold.errors import InvalidInput
from manifold.lab.geometry import linalg
from manifold.lab.geometry.records import Dimension, PointDimension
from manifold.lab.geometry.selection import (
    SpaceFilter,
    in_one_space,
    of_one_kind,
    sample,
    seed_of,
    unflagged,
)
from manifold.lab.local import storage_of
from manifold.schemas import hashing
from manifold.schemas.literals import Policy, Site
from manifold.schemas.states import Refs, State
from manifold.schemas.tensors import Array
from manifold.storage import Storage
from manifold.store import Store

_FEWEST_NEIGHBORS = 3


def dimension(
    store: Store,
    selection: Refs | None = None,
    *,
    model: str | None = None,
    layer: int | None = None,
    site: Site | None = None,
    policy: Policy | None = None,
    k: int = 20,
    seed: int = 0,
) -> Dimension:
    """Each point's dimension, from the Euclidean distances to its k nearest.

    A point is a one-row State, or with `policy="all"` a row of a trace. It reads low where the
    true dimension is high: docs/geometry.md says by how much.
    """
    storage, seed, warnings = storage_of(store), seed_of(seed), list[str]()
    k = validation.whole_number(k, "k", _FEWEST_NEIGHBORS, limits.LOCAL_NEIGHBORS)
    with storage.read():
        wanted = SpaceFilter.of(storage, model, layer, site, policy)
        states = in_one_space(storage, selection, wanted, warnings)
    states = of_one_kind(states, warnings)
    first = states[0]
    most = min(limits.POINTS, linalg.VALUES_HELD // first.width)
    states = sample(unflagged(states, warnings), most, warnings)
    places, points, sinks = _points(storage, states, most, seed, warnings)
    # Adding zero turns -0.0 into 0.0.
    hashes = [hashing.content_hash((point + 0.0).tobytes()) for point in points]
    distinct = dict(zip(hashes, points, strict=True))
    if len(distinct) <= _FEWEST_NEIGHBORS:
        raise InvalidInput(
            f"That is {validation.counted(len(distinct), 'distinct point')} in {first.space}, and a "
            f"dimension needs {_FEWEST_NEIGHBORS + 1}. Add States, or take the rows of traces "
            "with the policy all."
        )
    if k >= len(distinct):
        k = len(distinct) - 1
        warnings.append(f"With so few points k is {k}: no estimate is local, and all read low.")
    found = mle_dimensions(np.array(list(distinct.values())), k)
    if not (finite := np.isfinite(found)).any():
        raise InvalidInput("Every point's neighbours are equally far away. Try a larger k.")
    if first.policy == "all":
        warnings.append("A row's neighbours may be its own trace's, whose path is then measured.")
    by_hash = dict(zip(distinct, found.tolist(), strict=True))
    return Dimension(
        model=first.model,
        layer=first.layer,
        site=first.site,
        policy=first.policy,
        width=first.width,
        k=k,
        distribution=linalg.distribution(found[finite]),
        points=[
            PointDimension(
                state=state, row=row, dimension=by_hash[h] if np.isfinite(by_hash[h]) else None
            )
            for (state, row), h in zip(places, hashes, strict=True)
        ],
        duplicates=len(points) - len(distinct),
        sinks=sinks,
        seed=seed,
        warnings=warnings,
    )


def mle_dimensions(points: Array, k: int) -> Array:
    """For distinct points. With k - 2 where the likelihood has k - 1, the mean is unbiased."""
    centred = points - points.mean(axis=0)
    own, found = linalg.squared_norms(centred), np.full(len(points), np.nan)
    step = max(1, linalg.VALUES_AT_A_TIME // len(points))
    for start in range(0, len(points), step):
        # Products only nominate. Near twins need their distances from differences.
        for row, rough in enumerate(own - 2 * centred[start : start + step] @ centred.T, start):
            rough[row] = np.inf
            nearest = np.argpartition(rough, k - 1)[:k]
            logs = (
                np.log(np.maximum(linalg.squared_norms(points[nearest] - points[row]), 1e-300)) / 2
            )
            if (total := (logs.max() - logs).sum()) > 1e-9:
                found[row] = (k - 2) / total
    return found


def _points(
    storage: Storage, states: Sequence[State], most: int, seed: int, warnings: list[str]
) -> tuple[list[tuple[str, int]], list[Array], int]:
    """Each point's State and row, the points, and how many sinks there were."""
    total = sum(state.rows for state in states)
    taken = np.zeros(total, bool)
    taken[np.random.default_rng(seed).choice(total, min(most, total), replace=False)] = True
    if total > most:
        warnings.append(f"This is a sample: {most:,} of the {total:,} rows.")
    places, points, sinks, start = [], [], 0, 0
    for state, tensor in zip(states, storage.tensors([s.id for s in states]), strict=True):
        rows, own_sinks = linalg.non_sink_rows(tensor) if state.rows > 1 else (np.arange(1), 0)
        for row in rows[taken[start + rows]].tolist():
            places.append((state.id, row))
            points.append(tensor[row].astype(np.float64))
        sinks, start = sinks + own_sinks, start + state.rows
    return places, points, sinks
