"""Rows in a plane, for the eye alone."""

import warnings

import numpy as np

from manifold import extras, limits
from manifold.errors import Incompatible, InvalidInput
from manifold.lab.geometry import linalg, selection
from manifold.lab.geometry.records import ProjectedState, ProjectionMethod, SpaceProjection
from manifold.lab.local import storage_of
from manifold.schemas.literals import Site
from manifold.schemas.states import Ref, Space, State
from manifold.schemas.tensors import Array
from manifold.storage import Storage, refs
from manifold.storage.catalog.search_pool import PoolFilter
from manifold.store import Store
from manifold.validation import counted

# MERGED: The first two principal components, with numpy alone.


_BLOCK, _STEPS = 4, 80
_ROUNDING = 1e-12
"""An axis with less than this share of the variance has none."""


def pca_2d(vectors: Array) -> tuple[Array, Array]:
    """[rows, 2], and each axis's share of the variance. An axis's largest weight is positive."""
    rows = vectors.astype(np.float64)
    rows -= rows.mean(axis=0)
    plane, shares = np.zeros((len(rows), 2)), np.zeros(2)
    if not (scale := max(rows.max(), -rows.min())):
        return plane, shares
    rows /= scale
    products = rows @ rows.T
    total = products.trace()
    for axis, direction in enumerate(_leading_eigenvectors(products).T @ rows):
        if direction @ direction > _ROUNDING * total:
            direction *= np.sign(direction[np.abs(direction).argmax()]) / np.linalg.norm(direction)
            along = rows @ direction
            plane[:, axis], shares[axis] = along * scale, min(1, along @ along / total)
    return plane, shares


def _leading_eigenvectors(products: Array) -> Array:
    """Two, as columns. Block Lanczos finds them in a fraction of the time that all would take."""
    size = len(products)
    if size <= 2 * _BLOCK * _STEPS:
        return np.asarray(np.linalg.eigh(products).eigenvectors[:, :-3:-1])
    basis = np.empty((size, _BLOCK * _STEPS), order="F")
    block = np.random.default_rng(0).standard_normal((size, _BLOCK))
    for done in range(0, basis.shape[1], _BLOCK):
        known = basis[:, :done]
        for _ in range(2):  # Once leaves rounding errors, which grow.
            block = np.linalg.qr(block - known @ (known.T @ block)).Q
        basis[:, done : done + _BLOCK] = block
        block = products @ block
    basis = np.linalg.qr(basis).Q  # With few distinct rows, the blocks ran out of new directions.
    return np.asarray(basis @ np.linalg.eigh(basis.T @ products @ basis).eigenvectors[:, :-3:-1])


_NEIGHBORS = 15
_FEWEST_FOR_UMAP = 5


def require(method: ProjectionMethod) -> None:
    extras.require("plot", "A projection", "sklearn", *(["umap"] if method == "umap" else []))


def project(
    rows: Array, method: ProjectionMethod, seed: int
) -> tuple[Array, tuple[float, float] | None]:
    """[rows, 2], and for PCA each axis's share of the variance."""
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
    if len(rows) < _FEWEST_FOR_UMAP:
        raise InvalidInput(f"UMAP needs {_FEWEST_FOR_UMAP} rows. Use PCA.")
    from umap import UMAP

    neighbors = min(_NEIGHBORS, len(rows) - 1)
    umap = UMAP(neighbors, metric="precomputed", random_state=seed, n_jobs=1)
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore", UserWarning
        )  # Of an inverse transform, which none asks for.
        return np.asarray(umap.fit_transform(np.sqrt(linalg.squared_distances(rows))), np.float64)


# MERGED: A whole space in a plane, with its recorded lineage.


_STRETCH = 100
"""A sampled State brings the States of so many turns before and after it."""


def projection(
    store: Store,
    model: str | None = None,
    layer: int | None = None,
    *,
    site: Site | None = None,
    include: Ref | None = None,
) -> SpaceProjection:
    """PCA of the vectors that search uses. A large space is sampled; read the `warnings`.

    `include` is a State that the sample must have. It also says which space is meant.
    """
    storage = storage_of(store)

    def read() -> SpaceProjection:
        wanted = selection.SpaceFilter.of(storage, model, layer, site, None)
        if include is None:
            occupied = storage.models.occupied_spaces()
            space = selection.only_space(set(filter(wanted.allows, occupied)), occupied, wanted)
            return _plane(storage, space, None)
        state = refs.resolve(storage, include)
        if not wanted.allows(state.space):
            raise Incompatible(
                f"{state} is in {state.space}, which is not the space asked for. Leave out the "
                "model, the layer and the site, or pick another layer with REF@LAYER."
            )
        return _plane(storage, state.space, state)

    return storage.read_tensors(read)


def _plane(storage: Storage, space: Space, include: State | None) -> SpaceProjection:
    model = storage.models.get(space.model)
    row = storage.models.space(model, space.layer, space.site)
    assert row is not None
    scope, warnings = PoolFilter(row.key), []
    usable = storage.members.count(scope)
    if usable < row.size:
        warnings.append(f"Left out {counted(row.size - usable, 'State')}: zero or overflowing.")
    most = min(limits.PLANE_POINTS, linalg.VALUES_HELD // model.width)
    if usable > most:
        seqs = _sample(storage, row.key, most)
    else:
        seqs = set(storage.members.with_lowest_ids(row.key, most))
    if include is not None and include.flag:
        warnings.append(f"{include} is among them, so it has no point.")
    elif include is not None:
        seqs |= _with_its_conversation(storage, storage.vector_ref(include).seq, most)
    members = storage.members.among(scope, sorted(seqs))
    if len(members) < usable:
        warnings.append(
            f"This is a sample: {len(members):,} of the {usable:,} States. It favours named "
            "States and keeps conversations together, so it is not a fair one."
        )
    states = storage.states.by_seqs([member.seq for member in members])
    edges = storage.edges.among([state.id for state in states], limits.EDGES_SHOWN + 1)
    if len(edges) > limits.EDGES_SHOWN:
        warnings.append(f"Only {limits.EDGES_SHOWN:,} of the edges between them are shown.")
    places, shares = [], [0.0, 0.0]
    if members:
        plane, explained = pca_2d(storage.vectors(model, members))
        places, shares = plane.tolist(), explained.tolist()
    return SpaceProjection(
        **space._asdict(),
        states=row.size,
        explained=(shares[0], shares[1]),
        points=[
            ProjectedState(
                state=state.id, name=state.name, conversation=state.conversation, x=x, y=y
            )
            for state, (x, y) in zip(states, places, strict=True)
        ],
        edges=[edge.record() for edge in edges[: limits.EDGES_SHOWN]],
        warnings=warnings,
    )


def _sample(storage: Storage, space: int, most: int) -> set[int]:
    """Named States get up to half of the room. Ids are hashes, so the lowest are as if drawn."""
    named = storage.members.named_with_lowest_ids(space, most // 2)
    chosen = set(named)
    for seq in named + storage.members.with_lowest_ids(space, most):
        joining = _with_its_conversation(storage, seq, most) - chosen
        if len(chosen) + len(joining) > most:
            break
        chosen |= joining
    return chosen


def _with_its_conversation(storage: Storage, seq: int, most: int) -> set[int]:
    return {seq, *storage.members.around(seq, _STRETCH, most // 10)}
