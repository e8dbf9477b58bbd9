"""Trajectories: traces as curves in a plane, and their basins in the full space."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from manifold import limits, validation
from manifold.errors import InvalidInput, TooLarge
from manifold.lab.geometry import basins, linalg, projections
from manifold.lab.geometry.records import (
    Basin,
    ClusterSeparation,
    Curve,
    ProjectionMethod,
    Trajectories,
)
from manifold.lab.geometry.selection import (
    SpaceFilter,
    in_one_space,
    label,
    sample,
    seed_of,
    selected,
)
from manifold.lab.local import storage_of
from manifold.schemas.literals import Site
from manifold.schemas.states import Refs, State
from manifold.schemas.tensors import Array
from manifold.storage import Storage
from manifold.store import Store


class _Trace(NamedTuple):
    """Without its sinks."""

    length: int
    centre: Array
    scatter: float
    """Its rows' summed squared distances from the centre."""
    sinks: int
    drawn: Array
    points: Array


def trajectories(
    store: Store,
    selection: Refs | None = None,
    *,
    model: str | None = None,
    layer: int | None = None,
    site: Site | None = None,
    groups: Mapping[str, Refs] | None = None,
    method: ProjectionMethod = "pca",
    seed: int = 0,
) -> Trajectories:
    """One space's traces as curves, and whether they fall into basins. Needs the `plot` extra.

    `groups` names selections that you expect to differ, which are tested as they are. Without a
    `selection`, it takes the groups' traces, or else all that the space has.
    """
    storage, seed, warnings = storage_of(store), seed_of(seed), list[str]()
    validation.one_of(method, ProjectionMethod, "method")
    with storage.read():
        members = _members(storage, groups)
        if selection is None and members:
            selection = list(dict.fromkeys(each for ids in members.values() for each in ids))
        wanted = SpaceFilter.of(storage, model, layer, site, "all")
        states = in_one_space(storage, selection, wanted, warnings)
        states = sample(states, limits.CURVES, warnings)
        group_of = _group_of(states, members)
        labels = [label(storage, state) for state in states]
    projections.require(method)
    most = max(2, min(limits.POINTS, linalg.VALUES_HELD // states[0].width) // len(states))
    held = storage.tensors([state.id for state in states])
    traces = [_trace(state, tensor, most) for state, tensor in zip(states, held, strict=True)]
    if any(trace.length > most for trace in traces):
        warnings.append(f"A curve shows {most:,} rows at most, evenly spaced. Basins use them all.")
    plane, explained = projections.project(np.vstack([t.points for t in traces]), method, seed)
    points = np.split(plane, np.cumsum([len(trace.drawn) for trace in traces])[:-1])
    basin_of, separation = _basins(states, traces, seed, warnings)
    return Trajectories(
        model=states[0].model,
        layer=states[0].layer,
        site=states[0].site,
        method=method,
        explained=explained,
        curves=[
            Curve(
                state=state.id,
                label=labels[place],
                basin=basin_of.get(state.id),
                group=group_of.get(state.id),
                rows=traces[place].drawn.tolist(),
                points=points[place].tolist(),
            )
            for place, state in enumerate(states)
        ],
        basins=[
            Basin(states=[each for each, its in basin_of.items() if its == basin])
            for basin in sorted(set(basin_of.values()))
        ],
        separation=separation,
        group_separation=_groups(states, traces, group_of, seed) if group_of else None,
        sinks=sum(trace.sinks for trace in traces),
        draws=basins.DRAWS,
        seed=seed,
        warnings=warnings,
    )


def _members(storage: Storage, groups: Mapping[str, Refs] | None) -> dict[str, list[str]]:
    given = validation.pairs(groups or {}, "The groups", '{"name": selection}')
    if len(given) > limits.CURVES:
        raise TooLarge(f"That is over {limits.CURVES} groups. Give fewer.")
    members: dict[str, list[str]] = {}
    for name, selection in given:
        ids = members.setdefault(validation.label(name, "A group's name"), [])
        ids += [state.id for state in selected(storage, selection)]
        if sum(map(len, members.values())) > limits.SELECTED:
            raise TooLarge(f"That is over {limits.SELECTED:,} States. Select fewer at a time.")
    return members


def _group_of(states: Sequence[State], members: dict[str, list[str]]) -> dict[str, str]:
    group_of: dict[str, str] = {}
    for name, ids in members.items():
        own = [state for state in states if state.id in ids]
        if len(own) < 2 or len(members) < 2:
            raise InvalidInput(
                f"The group {validation.quoted(name)} has {validation.counted(len(own), 'trace')} in "
                f"{states[0].space}. Give two or more groups, each of two or more traces."
            )
        for state in own:
            if group_of.setdefault(state.id, name) != name:
                raise InvalidInput(f"{state} is in two groups. Give each trace to one.")
    return group_of


def _trace(state: State, tensor: Array, most: int) -> _Trace:
    rows, sinks = linalg.non_sink_rows(tensor)
    if not len(rows):
        raise InvalidInput(f"Every row of {state} is too large to measure. Leave it out.")
    centre = sum(b.sum(axis=0) for b in linalg.in_blocks(tensor[row] for row in rows)) / len(rows)
    blocks = linalg.in_blocks(tensor[row] for row in rows)
    scatter = sum(linalg.squared_norms(block - centre).sum() for block in blocks)
    drawn = rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)]
    points = tensor[drawn].astype(np.float64)
    return _Trace(len(rows), np.asarray(centre), scatter, sinks, drawn, points)


def _basins(
    states: Sequence[State], traces: Sequence[_Trace], seed: int, warnings: list[str]
) -> tuple[dict[str, int], ClusterSeparation | None]:
    """Copies of one trace would be a perfect basin, so they count once."""
    distinct = {state.hash: trace for state, trace in zip(states, traces, strict=True)}
    if copies := len(states) - len(distinct):
        warnings.append(f"Left out of the test as copies: {validation.counted(copies, 'trace')}.")
    if len(distinct) < basins.MIN_TRACES:
        warnings.append(f"A test for basins needs {basins.MIN_TRACES} different traces.")
        return {}, None
    division = basins.find_clusters(np.array([trace.centre for trace in distinct.values()]), seed)
    part_of = dict(zip(distinct, division.labels.tolist(), strict=True))
    parts = [part for part, size in Counter(part_of.values()).items() if size > 1]
    if len(parts) < 2 or division.p > basins.LEVEL:
        parts = []
    basin_of = {s.id: parts.index(part_of[s.hash]) for s in states if part_of[s.hash] in parts}
    return basin_of, _separation(list(distinct.values()), division)


def _groups(
    states: Sequence[State], traces: Sequence[_Trace], group_of: dict[str, str], seed: int
) -> ClusterSeparation:
    grouped = [trace for s, trace in zip(states, traces, strict=True) if s.id in group_of]
    names = [group_of[state.id] for state in states if state.id in group_of]
    labels = np.array([names.index(name) for name in names])
    return _separation(
        grouped, basins.score_groups(np.array([t.centre for t in grouped]), labels, seed)
    )


def _separation(traces: Sequence[_Trace], division: basins.Partition) -> ClusterSeparation:
    counts = np.array([trace.length for trace in traces], np.float64)
    centres = np.array([trace.centre for trace in traces])
    centres -= np.average(centres, axis=0, weights=counts)
    weights = (division.labels == np.unique(division.labels)[:, None]) * counts
    between = (linalg.squared_norms(weights @ centres) / weights.sum(axis=1)).sum()
    total = counts @ linalg.squared_norms(centres) + sum(trace.scatter for trace in traces)
    return ClusterSeparation(
        parts=len(weights),
        between=division.between,
        null_mean=division.null.mean(),
        null_high=np.quantile(division.null, 1 - basins.LEVEL),
        p=division.p,
        silhouette=division.silhouette,
        rows_between=between / total if total else 0,
    )
