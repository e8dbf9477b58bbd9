"""A whole space in a plane, with its recorded lineage."""

from manifold.lab.geometry import arrays, choosing, components
from manifold.lab.local import storage_of
from manifold.schemas import limits
from manifold.schemas.checks import counted
from manifold.schemas.errors import Incompatible
from manifold.schemas.states import Ref, Space, State
from manifold.schemas.views import Plane, PlanePoint
from manifold.schemas.words import Site
from manifold.storage import Storage, refs
from manifold.storage.catalog.members import Scope
from manifold.store import Store

_STRETCH = 100
"""A sampled State brings the States of so many turns before and after it."""


def projection(
    store: Store,
    model: str | None = None,
    layer: int | None = None,
    *,
    site: Site | None = None,
    include: Ref | None = None,
) -> Plane:
    """PCA of the vectors that search uses. A large space is sampled; read the `warnings`.

    `include` is a State that the sample must have. It also says which space is meant.
    """
    storage = storage_of(store)

    def read() -> Plane:
        wanted = choosing.Wanted.of(storage, model, layer, site, None)
        if include is None:
            occupied = storage.models.occupied_spaces()
            space = choosing.only_space(set(filter(wanted.allows, occupied)), occupied, wanted)
            return _plane(storage, space, None)
        state = refs.resolve(storage, include)
        if not wanted.allows(state.space):
            raise Incompatible(
                f"{state} is in {state.space}, which is not the space asked for. Leave out the "
                "model, the layer and the site, or pick another layer with REF@LAYER."
            )
        return _plane(storage, state.space, state)

    return storage.read_tensors(read)


def _plane(storage: Storage, space: Space, include: State | None) -> Plane:
    model = storage.models.get(space.model)
    row = storage.models.space(model, space.layer, space.site)
    assert row is not None
    scope, warnings = Scope(row.key), []
    usable = storage.members.count(scope)
    if usable < row.size:
        warnings.append(f"Left out {counted(row.size - usable, 'State')}: zero or overflowing.")
    most = min(limits.PLANE_POINTS, arrays.VALUES_HELD // model.width)
    if usable > most:
        seqs = _sample(storage, row.key, most)
    else:
        seqs = set(storage.members.with_lowest_ids(row.key, most))
    if include is not None and include.flag:
        warnings.append(f"{include} is among them, so it has no point.")
    elif include is not None:
        seqs |= _with_its_conversation(storage, storage.place(include).seq, most)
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
        plane, explained = components.first_two(storage.vectors(model, members))
        places, shares = plane.tolist(), explained.tolist()
    return Plane(
        **space._asdict(),
        states=row.size,
        explained=(shares[0], shares[1]),
        points=[
            PlanePoint(state=state.id, name=state.name, conversation=state.conversation, x=x, y=y)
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
