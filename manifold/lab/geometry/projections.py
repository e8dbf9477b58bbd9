"""Project a space or a set of rows into a plane, by PCA or UMAP. The results are for display."""

import warnings

import numpy as np

from manifold import extras, limits
from manifold.errors import Incompatible, InvalidInput
from manifold.lab.geometry import linalg
from manifold.lab.geometry.records import ProjectedState, ProjectionMethod, SpaceProjection
from manifold.lab.geometry.selection import SpaceFilter, pick_space
from manifold.schemas.literals import Site
from manifold.schemas.states import Ref, Space, State
from manifold.schemas.tensors import Array
from manifold.schemas.where import Where, parse
from manifold.storage import Storage, filtering, refs
from manifold.storage.catalog.search_pool import PoolFilter
from manifold.store import Store, local_storage
from manifold.validation import counted

_NEARBY_TURNS = 100
"""A sampled State brings the States of this many turns before and after it."""
_ROUNDING = 1e-12
"""An axis with less than this share of the variance counts as having none."""
_UMAP_NEIGHBORS = 15
_UMAP_MIN_ROWS = 5


def projection(
    store: Store,
    model: str | None = None,
    layer: int | None = None,
    *,
    site: Site | None = None,
    include: Ref | None = None,
    where: Where = None,
    experiments: bool = False,
) -> SpaceProjection:
    """Project a space's States onto their first two principal components.

    It uses the vectors that search does, and needs no extra. A space of over 2,000 States is
    sampled in favour of named States and whole conversations, and `warnings` says so.

    The vectors are centred but not scaled, so one State of huge norm can take an axis. Where
    `explained` is low, points that look near may be far apart.

    Args:
        store: A local store, from `manifold.open`.
        model: The space's model. It is needed only if several spaces fit.
        layer: The space's layer, likewise.
        site: The space's site. The default is the residual, if there is one.
        include: A State that the sample must have. It also says which space is meant.
        where: Use only States whose metadata fits, as for `store.search`.
        experiments: Also project the States that experiments made.

    Returns:
        A point for each State, and the recorded edges between them.

    Raises:
        Incompatible: `include` is not in the space that the other arguments name.
        InvalidInput: Several spaces fit.
        NotFound: No space fits, or there is no such State as `include`.
    """
    storage = local_storage(store)

    def read() -> SpaceProjection:
        space_filter = SpaceFilter.parse(storage, model, layer, site, None, where)
        if include is None:
            occupied = storage.models.occupied_spaces()
            fitting = list(filter(space_filter.matches_space, occupied))
            space = pick_space(storage.models.default_spaces(fitting), occupied, space_filter)
            return _project_space(storage, space, None, where, experiments)
        state = refs.resolve(storage, include)
        if not space_filter.matches_space(state.space):
            raise Incompatible(
                f"{state} is in {state.space}, which is not the space asked for. Leave out the "
                "model, the layer and the site, or pick another layer with REF@LAYER."
            )
        return _project_space(storage, state.space, state, where, experiments)

    return storage.read_tensors(read)


def _project_space(
    storage: Storage, space: Space, include: State | None, where: Where, experiments: bool
) -> SpaceProjection:
    model = storage.models.get(space.model)
    row = storage.models.space(model, space.layer, space.site)
    assert row is not None
    included = [] if include is None else [storage.vector_ref(include).seq]
    kept = filtering.seqs(storage, parse(where), [row.key])
    hidden = [] if experiments else storage.search_pool.of_experiments(row.key)
    only = None if kept is None else np.append(kept, included).astype(np.int64)
    pool, warnings = PoolFilter(row.key, only=only, but=list({*hidden} - {*included})), []
    usable = storage.search_pool.count(pool)
    if flagged := storage.search_pool.count_flagged(pool):
        warnings.append(f"Left out {counted(flagged, 'State')}: zero or overflowing.")
    limit = min(limits.PLANE_POINTS, linalg.VALUES_HELD // model.width)
    is_fair = usable <= limit or kept is not None or experiments
    if is_fair:
        seqs = set(storage.search_pool.sample(pool, limit))
    else:
        seqs = _sample_space(storage, row.key, limit)
    if include is not None and include.flag:
        warnings.append(f"{include} is among them, so it has no point.")
    elif include is not None:
        seqs |= _with_nearby_turns(storage, included[0], limit)
    members = storage.search_pool.among(pool, sorted(seqs))
    if len(members) < usable:
        bias = " It favours named States and keeps conversations together, so it is not a fair one."
        warnings.append(
            f"This is a sample: {len(members):,} of the {usable:,} States.{'' if is_fair else bias}"
        )
    states = storage.states.by_seqs([member.seq for member in members])
    edges = storage.edges.among([state.id for state in states], limits.EDGES_SHOWN + 1)
    if len(edges) > limits.EDGES_SHOWN:
        warnings.append(f"Only {limits.EDGES_SHOWN:,} of the edges between them are shown.")
    coordinates, shares = [], [0.0, 0.0]
    if members:
        plane, explained = pca_2d(storage.vectors(model, members))
        coordinates, shares = plane.tolist(), explained.tolist()
    return SpaceProjection(
        **space._asdict(),
        states=usable + flagged,
        explained=(shares[0], shares[1]),
        points=[
            ProjectedState(
                state=state.id, name=state.name, conversation=state.conversation, x=x, y=y
            )
            for state, (x, y) in zip(states, coordinates, strict=True)
        ],
        edges=[edge.record() for edge in edges[: limits.EDGES_SHOWN]],
        warnings=warnings,
    )


def _sample_space(storage: Storage, space: int, limit: int) -> set[int]:
    """Choose up to `limit` States by `seq`, of which named States may be up to half.

    Ids are hashes, so taking the lowest is like drawing at random.
    """
    named = storage.search_pool.named_with_lowest_ids(space, limit // 2)
    chosen = set(named)
    for seq in named + storage.search_pool.with_lowest_ids(space, limit):
        joining = _with_nearby_turns(storage, seq, limit) - chosen
        if len(chosen) + len(joining) > limit:
            break
        chosen |= joining
    return chosen


def _with_nearby_turns(storage: Storage, seq: int, limit: int) -> set[int]:
    return {seq, *storage.search_pool.around(seq, _NEARBY_TURNS, limit // 10)}


def pca_2d(vectors: Array) -> tuple[Array, Array]:
    """Project rows onto their first two principal components, with numpy alone.

    Each axis's largest weight is made positive, so that its sign is the same every time.

    Returns:
        The coordinates, [rows, 2], and each axis's share of the variance.
    """
    rows = vectors.astype(np.float64)
    rows -= rows.mean(axis=0)
    plane, shares = np.zeros((len(rows), 2)), np.zeros(2)
    if not (scale := max(rows.max(), -rows.min())):
        return plane, shares
    rows /= scale
    # Both Gram matrices have the same leading eigenvalues, so decompose the smaller one.
    is_wide = rows.shape[1] > len(rows)
    gram = rows @ rows.T if is_wide else rows.T @ rows
    total = gram.trace()
    variances, eigenvectors = np.linalg.eigh(gram)
    for axis, variance in enumerate(variances[::-1][:2]):
        if variance > _ROUNDING * total:
            leading = eigenvectors[:, -1 - axis]
            direction = leading @ rows if is_wide else leading
            direction *= np.sign(direction[np.abs(direction).argmax()]) / np.linalg.norm(direction)
            plane[:, axis], shares[axis] = rows @ direction * scale, min(1, variance / total)
    return plane, shares


def require_extra(method: ProjectionMethod) -> None:
    """Raise `Unavailable` unless the packages for `project_rows` are installed."""
    extras.require("plot", "A projection", "sklearn", *(["umap"] if method == "umap" else []))


def project_rows(
    rows: Array, method: ProjectionMethod, seed: int
) -> tuple[Array, tuple[float, float] | None]:
    """Return the rows' coordinates, [rows, 2], and for PCA each axis's share of the variance."""
    if (rows == rows[0]).all():
        return np.zeros((len(rows), 2)), None
    rows = rows - rows.mean(axis=0)
    scale = np.abs(rows).max()
    rows /= scale
    if method == "umap":
        return _umap(rows, seed), None
    from sklearn.decomposition import KernelPCA

    # With a linear kernel it is exact PCA, and far quicker where rows are few and wide.
    pca = KernelPCA(2, kernel="linear", random_state=seed)
    plane = pca.fit_transform(rows) * scale
    first, second = pca.eigenvalues_ / linalg.squared_norms(rows).sum()
    return plane, (first, second)


def _umap(rows: Array, seed: int) -> Array:
    if len(rows) < _UMAP_MIN_ROWS:
        raise InvalidInput(f"UMAP needs {_UMAP_MIN_ROWS} rows. Use PCA.")
    from umap import UMAP

    neighbors = min(_UMAP_NEIGHBORS, len(rows) - 1)
    umap = UMAP(neighbors, metric="precomputed", random_state=seed, n_jobs=1)
    with warnings.catch_warnings():
        # UMAP warns that it will have no inverse transform, which is not needed.
        warnings.simplefilter("ignore", UserWarning)
        return np.asarray(umap.fit_transform(np.sqrt(linalg.squared_distances(rows))), np.float64)
