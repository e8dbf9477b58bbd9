"""Local intrinsic dimension, by Levina and Bickel's maximum-likelihood estimate."""

from collections.abc import Sequence

import numpy as np

from manifold import limits, validation
from manifold.errors import InvalidInput
from manifold.lab.geometry import linalg
from manifold.lab.geometry.records import Dimension, PointDimension
from manifold.lab.geometry.selection import (
    SpaceFilter,
    check_seed,
    drop_flagged,
    keep_one_site_and_policy,
    sample_states,
    select_one_space,
)
from manifold.schemas import hashing
from manifold.schemas.literals import Policy, Site
from manifold.schemas.states import Refs, State
from manifold.schemas.tensors import Array
from manifold.schemas.where import Where
from manifold.storage import Storage
from manifold.store import Store, local_storage
from manifold.validation import counted

_MIN_NEIGHBORS = 3


def dimension(
    store: Store,
    selection: Refs | None = None,
    *,
    model: str | None = None,
    layer: int | None = None,
    site: Site | None = None,
    policy: Policy | None = None,
    where: Where = None,
    k: int = 20,
    seed: int = 0,
) -> Dimension:
    """Estimate the intrinsic dimension around each point, from its `k` nearest neighbours.

    A point is a one-row State or, with `policy="all"`, a row of a trace. Distances are Euclidean.
    The estimate is too low where the true dimension is high: docs/evaluation.md says how much.

    One point's estimate is noisy, so read the distribution. Rows read low if their neighbours are
    their own trace's, or are the same token in other traces.

    Args:
        store: A local store, from `manifold.open`.
        selection: Refs and patterns. The default is the whole space, sampled if it is large.
        model: The space's model. It is needed only if several spaces fit.
        layer: The space's layer, likewise.
        site: The space's site. The default is the residual, if there is one.
        policy: Use only States of this policy. The default is the commonest one-row policy.
        where: Use only States whose metadata fits, as for `store.search`.
        k: How many neighbours each estimate uses, from 3 to 200.
        seed: Seeds the sampling of rows, where there are too many to use them all.

    Returns:
        Each point's estimate, and their distribution.

    Raises:
        InvalidInput: Several spaces fit, there are under four distinct points, or every point's
            neighbours are equally far away.
        NotFound: No State fits.
    """
    storage, seed, warnings = local_storage(store), check_seed(seed), list[str]()
    k = validation.whole_number(k, "k", _MIN_NEIGHBORS, limits.LOCAL_NEIGHBORS)
    with storage.read():
        space_filter = SpaceFilter.parse(storage, model, layer, site, policy, where)
        states = select_one_space(storage, selection, space_filter, warnings)
    states = keep_one_site_and_policy(states, warnings)
    first = states[0]
    limit = min(limits.POINTS, linalg.VALUES_HELD // first.width)
    states = sample_states(drop_flagged(states, warnings), limit, warnings)
    locations, points, sinks = _read_points(storage, states, limit, seed, warnings)
    # Adding zero turns -0.0 into 0.0.
    hashes = [hashing.content_hash((point + 0.0).tobytes()) for point in points]
    distinct = dict(zip(hashes, points, strict=True))
    if len(distinct) <= _MIN_NEIGHBORS:
        raise InvalidInput(
            f"That is {counted(len(distinct), 'distinct point')} in {first.space}, and a "
            f"dimension needs {_MIN_NEIGHBORS + 1}. Add States, or take the rows of traces "
            "with the policy all."
        )
    if k >= len(distinct):
        k = len(distinct) - 1
        warnings.append(f"With so few points k is {k}: no estimate is local, and all read low.")
    estimates = mle_dimensions(np.array(list(distinct.values())), k)
    if not (finite := np.isfinite(estimates)).any():
        raise InvalidInput("Every point's neighbours are equally far away. Try a larger k.")
    if first.policy == "all":
        warnings.append("A row's neighbours may be its own trace's, whose path is then measured.")
    by_hash = dict(zip(distinct, estimates.tolist(), strict=True))
    return Dimension(
        model=first.model,
        layer=first.layer,
        site=first.site,
        policy=first.policy,
        width=first.width,
        k=k,
        distribution=linalg.summarize(estimates[finite]),
        points=[
            PointDimension(
                state=state, row=row, dimension=by_hash[h] if np.isfinite(by_hash[h]) else None
            )
            for (state, row), h in zip(locations, hashes, strict=True)
        ],
        duplicates=len(points) - len(distinct),
        sinks=sinks,
        seed=seed,
        warnings=warnings,
    )


def mle_dimensions(points: Array, k: int) -> Array:
    """Estimate the dimension at each of some distinct points: NaN if its neighbours all tie.

    The numerator is k - 2 where the likelihood has k - 1, which makes the mean unbiased.
    """
    centred = points - points.mean(axis=0)
    norms, estimates = linalg.squared_norms(centred), np.full(len(points), np.nan)
    step = max(1, linalg.VALUES_AT_A_TIME // len(points))
    for start in range(0, len(points), step):
        # Dot products only pick the neighbours. They are too imprecise for near-duplicates, so the
        # distances come from differences.
        for row, rough in enumerate(norms - 2 * centred[start : start + step] @ centred.T, start):
            rough[row] = np.inf
            nearest = np.argpartition(rough, k - 1)[:k]
            logs = (
                np.log(np.maximum(linalg.squared_norms(points[nearest] - points[row]), 1e-300)) / 2
            )
            if (total := (logs.max() - logs).sum()) > 1e-9:
                estimates[row] = (k - 2) / total
    return estimates


def _read_points(
    storage: Storage, states: Sequence[State], limit: int, seed: int, warnings: list[str]
) -> tuple[list[tuple[str, int]], list[Array], int]:
    """Read up to `limit` rows. Return each one's State and row, the rows, and the sinks' count."""
    total = sum(state.rows for state in states)
    taken = np.zeros(total, bool)
    taken[np.random.default_rng(seed).choice(total, min(limit, total), replace=False)] = True
    if total > limit:
        warnings.append(f"This is a sample: {limit:,} of the {total:,} rows.")
    locations, points, sinks, start = [], [], 0, 0
    for state, tensor in zip(states, storage.tensors([s.id for s in states]), strict=True):
        rows, trace_sinks = linalg.non_sink_rows(tensor) if state.rows > 1 else (np.arange(1), 0)
        for row in rows[taken[start + rows]].tolist():
            locations.append((state.id, row))
            points.append(tensor[row].astype(np.float64))
        sinks, start = sinks + trace_sinks, start + state.rows
    return locations, points, sinks
