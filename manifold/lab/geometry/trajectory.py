"""Trajectories: draw traces as curves in a plane, and test whether they cluster into basins.

A projection can invent clusters, so basins are judged on the traces' centres in the full space.
A trace is one observation, however many rows it has, because its rows follow from each other.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from manifold import limits, validation
from manifold.errors import InvalidInput, TooLarge
from manifold.lab.geometry import linalg, projections
from manifold.lab.geometry.findings import LEVEL, MIN_TRACES, TOO_FEW_TRACES
from manifold.lab.geometry.records import (
    Basin,
    ClusterSeparation,
    Curve,
    ProjectionMethod,
    Trajectories,
)
from manifold.lab.geometry.selection import (
    SpaceFilter,
    check_seed,
    display_label,
    resolve_selection,
    sample_states,
    select_one_space,
)
from manifold.schemas import uncertainty
from manifold.schemas.literals import Site
from manifold.schemas.states import Refs, State
from manifold.schemas.tensors import Array
from manifold.schemas.where import Where
from manifold.storage import Storage
from manifold.store import Store, local_storage
from manifold.validation import counted

NULL_DRAWS = 999
_MAX_PARTS = 8


class _TraceSummary(NamedTuple):
    """What the analysis keeps of a trace, whose attention sinks are left out."""

    length: int
    centre: Array
    scatter: float
    """Its rows' summed squared distances from the centre."""
    sinks: int
    shown_rows: Array
    """The indices of the rows that its curve shows."""
    points: Array
    """Those rows."""

    @property
    def key(self) -> bytes:
        """The same for traces that the tests cannot tell apart, whatever their sinks."""
        return bytes((self.centre + 0.0).tobytes())  # Adding zero turns -0.0 into 0.0.


class Partition(NamedTuple):
    """A partition of the traces, and how well it separates their centres."""

    labels: Array
    """Each trace's part. A trace that is alone in its part belongs to no basin."""
    between: float
    """The share of the centres' variance that lies between the parts."""
    null: Array
    """That share in each draw from the null."""
    p: float
    silhouette: float


def trajectories(
    store: Store,
    selection: Refs | None = None,
    *,
    model: str | None = None,
    layer: int | None = None,
    site: Site | None = None,
    where: Where = None,
    groups: Mapping[str, Refs] | None = None,
    method: ProjectionMethod = "pca",
    seed: int = 0,
) -> Trajectories:
    """Project one space's traces into a plane, and test whether they fall into basins.

    Each trace counts once, as the mean of its rows without attention sinks, and the test needs four
    different traces. Ward's method cuts those means into two to eight parts in the full space. They
    are basins only if they are clumpier than both a Gaussian and a uniform cloud of the same shape,
    which does not show an attractor. One far-off trace can hide basins among the rest. The p-value
    is for one space, so correct it if you try many layers.

    Args:
        store: A local store, from `manifold.open`.
        selection: Refs and patterns. The default is the groups' traces, or else all that the
            space has. Over 100 traces are sampled.
        model: The space's model. It is needed only if several spaces fit.
        layer: The space's layer, likewise.
        site: The space's site. The default is the residual, if there is one.
        where: Use only States whose metadata fits, as for `store.search`.
        groups: Named selections that you expect to differ, which are tested as they are. Give two
            or more, each of two or more traces. Two groups need four traces each for p to fall
            below 0.05.
        method: `pca` or `umap`. It changes only the curves, and not the tests.
        seed: Seeds the tests and the projection.

    Returns:
        A curve for each trace, the basins, and how well the basins and the groups separate.

    Raises:
        InvalidInput: Several spaces fit, a group is too small, a trace is in two groups, or no
            trace has a row for each token.
        NotFound: No trace fits.
        TooLarge: There are too many groups, or too many States in them.
        Unavailable: The `plot` extra is not installed.
    """
    storage, seed, warnings = local_storage(store), check_seed(seed), list[str]()
    validation.one_of(method, ProjectionMethod, "method")
    with storage.read():
        members = _resolve_groups(storage, groups)
        if selection is None and members:
            selection = list(dict.fromkeys(each for ids in members.values() for each in ids))
        space_filter = SpaceFilter.parse(storage, model, layer, site, "all", where)
        states = select_one_space(storage, selection, space_filter, warnings)
        states = sample_states(_consecutive_traces(states, warnings), limits.CURVES, warnings)
        group_of = _assign_groups(states, members)
        labels = [display_label(storage, state) for state in states]
    projections.require_extra(method)
    max_rows = max(2, min(limits.POINTS, linalg.VALUES_HELD // states[0].width) // len(states))
    tensors = storage.tensors([state.id for state in states])
    traces = [
        _summarize_trace(state, tensor, max_rows)
        for state, tensor in zip(states, tensors, strict=True)
    ]
    if any(trace.length > max_rows for trace in traces):
        warnings.append(
            f"A curve shows {max_rows:,} rows at most, evenly spaced. Basins use them all."
        )
    plane, explained = projections.project_rows(np.vstack([t.points for t in traces]), method, seed)
    points = np.split(plane, np.cumsum([len(trace.shown_rows) for trace in traces])[:-1])
    basin_of, separation = _test_basins(states, traces, seed, warnings)
    return Trajectories(
        model=states[0].model,
        layer=states[0].layer,
        site=states[0].site,
        method=method,
        explained=explained,
        curves=[
            Curve(
                state=state.id,
                label=labels[index],
                basin=basin_of.get(state.id),
                group=group_of.get(state.id),
                rows=traces[index].shown_rows.tolist(),
                points=points[index].tolist(),
            )
            for index, state in enumerate(states)
        ],
        basins=[
            Basin(states=[each for each, assigned in basin_of.items() if assigned == basin])
            for basin in sorted(set(basin_of.values()))
        ],
        separation=separation,
        group_separation=_test_groups(states, traces, group_of, seed) if group_of else None,
        sinks=sum(trace.sinks for trace in traces),
        draws=NULL_DRAWS,
        seed=seed,
        warnings=warnings,
    )


def _consecutive_traces(states: Sequence[State], warnings: list[str]) -> list[State]:
    """Leave out the traces whose curves would not follow their tokens."""
    kept = []
    left_out = Counter[str]()
    for state in states:
        if state.uncertainty in uncertainty.NOT_CONSECUTIVE:
            left_out[uncertainty.MEANINGS[state.uncertainty]] += 1
        else:
            kept.append(state)
    if not kept:
        raise InvalidInput(
            f"No trace has a row for each token. {next(iter(left_out))} {uncertainty.CURE}"
        )
    warnings += [f"Left out: {counted(n, 'trace')}. {why}" for why, n in left_out.items()]
    return kept


def _resolve_groups(storage: Storage, groups: Mapping[str, Refs] | None) -> dict[str, list[str]]:
    """Map each group's name to the ids that it selects."""
    given = validation.pairs(groups or {}, "The groups", '{"name": selection}')
    if len(given) > limits.CURVES:
        raise TooLarge(f"That is over {limits.CURVES} groups. Give fewer.")
    members: dict[str, list[str]] = {}
    for name, selection in given:
        ids = members.setdefault(validation.label(name, "A group's name"), [])
        ids += [state.id for state in resolve_selection(storage, selection, None)]
        if sum(map(len, members.values())) > limits.SELECTED:
            raise TooLarge(f"That is over {limits.SELECTED:,} States. Select fewer at a time.")
    return members


def _assign_groups(states: Sequence[State], members: dict[str, list[str]]) -> dict[str, str]:
    """Map the id of each trace that is in a group to that group's name."""
    group_of: dict[str, str] = {}
    for name, ids in members.items():
        grouped = [state for state in states if state.id in ids]
        if len(grouped) < 2 or len(members) < 2:
            raise InvalidInput(
                f"The group {validation.quoted(name)} has {counted(len(grouped), 'trace')} in "
                f"{states[0].space}. Give two or more groups, each of two or more traces."
            )
        for state in grouped:
            if group_of.setdefault(state.id, name) != name:
                raise InvalidInput(f"{state} is in two groups. Give each trace to one.")
    return group_of


def _summarize_trace(state: State, tensor: Array, max_rows: int) -> _TraceSummary:
    rows, sinks = linalg.non_sink_rows(tensor)
    if not len(rows):
        raise InvalidInput(f"Every row of {state} is too large to measure. Leave it out.")
    centre = sum(b.sum(axis=0) for b in linalg.in_blocks(tensor[row] for row in rows)) / len(rows)
    blocks = linalg.in_blocks(tensor[row] for row in rows)
    scatter = sum(linalg.squared_norms(block - centre).sum() for block in blocks)
    shown_rows = rows[np.linspace(0, len(rows) - 1, min(max_rows, len(rows))).round().astype(int)]
    points = tensor[shown_rows].astype(np.float64)
    return _TraceSummary(len(rows), np.asarray(centre), scatter, sinks, shown_rows, points)


def _test_basins(
    states: Sequence[State], traces: Sequence[_TraceSummary], seed: int, warnings: list[str]
) -> tuple[dict[str, int], ClusterSeparation | None]:
    """Cluster the traces, and map the id of each one that is in a basin to that basin.

    Copies of one trace would make a perfect basin, so they count once.
    """
    distinct = {trace.key: trace for trace in traces}
    if copies := len(states) - len(distinct):
        warnings.append(f"Left out of the test as copies: {counted(copies, 'trace')}.")
    if len(distinct) < MIN_TRACES:
        warnings.append(TOO_FEW_TRACES)
        return {}, None
    partition = find_clusters(np.array([trace.centre for trace in distinct.values()]), seed)
    part_of = dict(zip(distinct, partition.labels.tolist(), strict=True))
    parts = [part for part, size in Counter(part_of.values()).items() if size > 1]
    if len(parts) < 2 or partition.p > LEVEL:
        parts = []
    own_parts = zip(states, (part_of[trace.key] for trace in traces), strict=True)
    basin_of = {state.id: parts.index(part) for state, part in own_parts if part in parts}
    return basin_of, _separation(list(distinct.values()), partition)


def _test_groups(
    states: Sequence[State], traces: Sequence[_TraceSummary], group_of: dict[str, str], seed: int
) -> ClusterSeparation | None:
    """Test the named groups. Copies within a group are no more evidence, so they count once."""
    members = [(s.id, trace) for s, trace in zip(states, traces, strict=True) if s.id in group_of]
    distinct = {(group_of[state_id], trace.key): trace for state_id, trace in members}
    names, grouped = [name for name, _ in distinct], list(distinct.values())
    if min(Counter(names).values()) < 2:
        return None
    labels = np.array([names.index(name) for name in names])
    return _separation(grouped, score_groups(np.array([t.centre for t in grouped]), labels, seed))


def _separation(traces: Sequence[_TraceSummary], partition: Partition) -> ClusterSeparation:
    counts = np.array([trace.length for trace in traces], np.float64)
    centres = np.array([trace.centre for trace in traces])
    centres -= np.average(centres, axis=0, weights=counts)
    weights = (partition.labels == np.unique(partition.labels)[:, None]) * counts
    between = (linalg.squared_norms(weights @ centres) / weights.sum(axis=1)).sum()
    total = counts @ linalg.squared_norms(centres) + sum(trace.scatter for trace in traces)
    return ClusterSeparation(
        parts=len(weights),
        sizes=np.count_nonzero(weights, axis=1).tolist(),
        between=partition.between,
        null_mean=partition.null.mean(),
        null_high=np.quantile(partition.null, 1 - LEVEL),
        p=partition.p,
        silhouette=partition.silhouette,
        rows_between=between / total if total else 0,
    )


def score_groups(centres: Array, labels: Array, seed: int) -> Partition:
    """Test groups that were fixed in advance, by permuting whole traces among them."""
    squared = linalg.squared_distances(centres - centres.mean(axis=0))
    # Try every labeling where there are few, so that a p near the level does not depend on luck.
    others = list(islice(_other_labelings(labels), NULL_DRAWS + 1))
    if len(others) > NULL_DRAWS:
        others = list(
            np.random.default_rng(seed).permuted(np.tile(labels, (NULL_DRAWS, 1)), axis=1)
        )
    parts = np.array_split(np.vstack([labels, *others]), _batch_count(len(centres)))
    shares = np.concatenate([_between_share(squared[None], part) for part in parts if len(part)])
    p = float(np.mean(shares >= shares[0]))
    return Partition(labels, shares[0], shares[1:], p, _silhouette(squared, labels))


def _other_labelings(labels: Array) -> Iterator[Array]:
    """Yield every other way to give the traces these labels."""

    def assign(labeling: Array, groups: list[int]) -> Iterator[Array]:
        if not groups:
            yield labeling
            return
        for indices in combinations(np.flatnonzero(labeling < 0), int((labels == groups[0]).sum())):
            filled = labeling.copy()
            filled[list(indices)] = groups[0]
            yield from assign(filled, groups[1:])

    labelings = assign(np.full_like(labels, -1), np.unique(labels).tolist())
    return (labeling for labeling in labelings if (labeling != labels).any())


def find_clusters(centres: Array, seed: int) -> Partition:
    """Find the best of Ward's clusterings, and test it against nulls that are clustered afresh.

    Permuting labels would not do: clusters picked from the data beat that every time. Nor would
    permuting each coordinate, which makes the cloud round, so that any long cloud seems to be two.
    Instead the centres' principal scores are permuted among traces and axes, and each axis gets its
    spread back. The null is then one cloud of exactly the same shape.

    That cloud is roughly Gaussian, and traces spread evenly along a line beat it with no gap
    between them. So the clustering must also beat clouds whose scores are uniform.
    """
    rng, count = np.random.default_rng(seed), len(centres)
    scores, spreads = _principal_scores(centres, rng)
    cuts = range(2, min(_MAX_PARTS, count - 2) + 1)
    (labels,), observed = _cluster((scores * spreads)[None], cuts)

    def null(draw: Callable[[int], Array]) -> Array:
        sizes = map(len, np.array_split(np.arange(NULL_DRAWS), _batch_count(count)))
        clouds = (_orthonormal(draw(n).reshape(n, *scores.shape)) * spreads for n in sizes)
        return np.vstack([_cluster(batch, cuts)[1] for batch in clouds])

    nulls = [
        null(lambda n: rng.permuted(np.tile(scores.ravel(), (n, 1)), axis=1)),
        null(lambda n: rng.uniform(size=(n, scores.size))),
    ]
    each_p = np.stack([_corrected_p_values(np.vstack([observed, shares])) for shares in nulls])
    p = each_p.max(axis=0)
    squared = linalg.squared_distances(scores * spreads)
    silhouettes = np.array([_silhouette(squared, cut) for cut in labels])
    best = int(np.where(p <= max(LEVEL, p.min()), silhouettes, -np.inf).argmax())
    harder = nulls[each_p[:, best].argmax()]
    return Partition(labels[best], observed[0, best], harder[:, best], p[best], silhouettes[best])


def _corrected_p_values(shares: Array) -> Array:
    """Return a p-value for each cut of row 0 of `shares`, whose other rows are the null's.

    The number of parts is chosen from the data too, so a cut is compared with each draw's best.
    """
    ranks = np.stack([np.searchsorted(np.sort(cut), cut) for cut in shares.T], axis=1)
    return np.asarray((ranks.max(axis=1)[:, None] >= ranks[0]).mean(axis=0))


def _cluster(clouds: Array, cuts: range) -> tuple[Array, Array]:
    """Return each cloud's labels at each cut, and the share of variance between those parts."""
    squared = linalg.squared_distances(clouds)
    labels = ward_labels(squared, cuts)
    return labels, np.stack([_between_share(squared, cut) for cut in labels.swapaxes(0, 1)], axis=1)


def ward_labels(squared: Array, cuts: range) -> Array:
    """Cluster a batch of clouds by Ward's method, and return labels as [clouds, cuts, points].

    `squared` holds each cloud's squared distances, and `cuts` the numbers of parts. scipy's
    `linkage` takes one cloud at a time, and a null has 999.
    """
    clouds, count = np.arange(len(squared)), squared.shape[1]
    costs = np.where(np.eye(count, dtype=bool), np.inf, squared)
    sizes, roots = np.ones(costs.shape[:2]), np.tile(np.arange(count), (len(costs), 1))
    labels = []
    for parts in range(count - 1, cuts[0] - 1, -1):
        a, b = np.divmod(costs.reshape(len(costs), -1).argmin(axis=1), count)
        size_a, size_b = sizes[clouds, a, None], sizes[clouds, b, None]
        merged = (sizes + size_a) * costs[clouds, a] + (sizes + size_b) * costs[clouds, b]
        merged = (merged - sizes * costs[clouds, a, b, None]) / (sizes + size_a + size_b)
        costs[clouds, a], costs[clouds, :, a] = merged, merged
        costs[clouds, b], costs[clouds, :, b] = np.inf, np.inf
        sizes[clouds, a] += sizes[clouds, b]
        roots = np.where(roots == b[:, None], a[:, None], roots)
        if parts in cuts:
            ranks = np.cumsum(roots == np.arange(count), axis=1) - 1
            labels.append(np.take_along_axis(ranks, roots, axis=1))
    return np.stack(labels[::-1], axis=1)


def _between_share(squared: Array, labels: Array) -> Array:
    """Compute the share of the centres' variance between parts, for each row of `labels`.

    Lone traces are left out, or one stray would pass for a cluster.
    """
    members = labels[:, :, None] == np.arange(labels.max() + 1)
    weights = (members & (members.sum(axis=1, keepdims=True) > 1)).astype(np.float64)
    sums, sizes = weights.swapaxes(1, 2) @ squared @ weights, weights.sum(axis=1)
    within = (np.einsum("dpp->dp", sums) / np.maximum(sizes, 1)).sum(axis=1)
    total = sums.sum(axis=(1, 2)) / sizes.sum(axis=1)
    # Rounded, so that one partition ties with itself under other labels.
    return np.asarray((total - within) / np.where(total > 0, total, 1)).round(10)


def _silhouette(squared: Array, labels: Array) -> float:
    from sklearn.metrics import silhouette_score

    return float(silhouette_score(np.sqrt(squared), labels, metric="precomputed"))


def _principal_scores(centres: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return principal scores of unit length, [n, n - 1], and each axis's spread.

    Together they keep every distance between the centres.
    """
    centred, count = centres - centres.mean(axis=0), len(centres)
    # In a random basis, so that axes of no spread do not come out as spikes.
    basis = _orthonormal(rng.normal(size=(count, count - 1)))
    rotated = basis.T @ centred
    variances, axes = np.linalg.eigh(rotated @ rotated.T)
    return basis @ axes[:, ::-1], np.sqrt(np.maximum(variances[::-1], 0))


def _orthonormal(scores: Array) -> Array:
    return np.asarray(np.linalg.qr(scores - scores.mean(axis=-2, keepdims=True))[0])


def _batch_count(count: int) -> int:
    return 1 + NULL_DRAWS * count**2 // 2**18
