"""What `manifold.maps` offers."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, overload

from manifold.errors import InvalidInput
from manifold.lab.local import storage_of
from manifold.lab.maps import applying, fitting, keeping, plots
from manifold.lab.maps.records import FitSettings, FittedMap, Map, MappedState
from manifold.lab.splits import HeldOut
from manifold.schemas import names
from manifold.schemas.base import validated
from manifold.schemas.literals import MapMethod, MapReduction
from manifold.schemas.states import Ref, Refs, State
from manifold.storage.catalog.artifacts import Artifact
from manifold.store import Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def fit(
    store: Store,
    source: Refs | None = None,
    target: Refs | None = None,
    *,
    pairs: fitting.PairList | None = None,
    in_order: bool = False,
    method: MapMethod = "ridge",
    strength: float | None = None,
    reduce: MapReduction = "mean",
    held_out: HeldOut = 0.2,
    seed: int = 0,
    name: str | None = None,
) -> FittedMap:
    """Fit a linear map, test it on held-out pairs, and keep it. Look at `accepted`.

    Two selections pair by their stored text, or by place if they are `in_order`. Or give `pairs`:
    (source, target) or (source, target, group), in a list or a file. A trace counts by its
    `reduce`. Without a `strength`, ridge's is cross-validated on the training pairs.
    """
    storage = storage_of(store)
    asked = validated(FitSettings, method=method, strength=strength, reduce=reduce, seed=seed)
    if asked.method == "procrustes" and asked.strength is not None:
        raise InvalidInput("Only ridge has a strength. Leave it out, or use ridge.")
    # Whether the name is taken shows only after the fit, which may be that very map again.
    name = None if name is None else names.valid_name(name)
    with storage.read():
        pairing, given = fitting.paired(storage, source, target, pairs, in_order)
    return fitting.fit(storage, pairing, given, held_out, asked, name)


@overload
def apply(store: Store, ref: str | Map, states: Ref, *, name: str | None = None) -> MappedState: ...  # type: ignore[overload-overlap]
@overload
def apply(
    store: Store, ref: str | Map, states: Iterable[Ref], *, name: str | None = None
) -> list[MappedState]: ...
def apply(
    store: Store, ref: str | Map, states: Refs, *, name: str | None = None
) -> MappedState | list[MappedState]:
    """Store a State's image in the target space, as its child. Repeating it gives the same State.

    One ref gives one State, and a list of refs and patterns gives a list. Read the `warnings`.
    """
    storage, artifact = storage_of(store), _find(store, ref)
    if isinstance(states, str | State):
        return applying.apply(storage, artifact, [store.get(states)], name)[0]
    return applying.apply(storage, artifact, store.select(states), name)


def ls(store: Store) -> list[Map]:
    """Every map, accepted or not, oldest first."""
    storage = storage_of(store)
    with storage.read():
        return [keeping.described(storage, each) for each in storage.artifacts.all("map")]


def get(store: Store, ref: str) -> Map:
    """`ref` is a map's name, or the start of its id."""
    return keeping.described(storage_of(store), _find(store, ref))


def remove(store: Store, ref: str | Map) -> Map:
    """The States that it made stay."""
    storage = storage_of(store)
    with storage.write():
        storage.artifacts.remove(artifact := _find(store, ref))
        return keeping.described(storage, artifact)


def figure(store: Store, ref: str | Map) -> "Figure":
    """Held-out retrieval and errors, beside the baselines. It needs the `plot` extra."""
    storage, artifact = storage_of(store), _find(store, ref)
    return plots.draw(keeping.described(storage, artifact), keeping.content_of(storage, artifact))


def _find(store: Store, ref: str | Map) -> Artifact:
    return storage_of(store).artifacts.find("map", ref.id if isinstance(ref, Map) else ref)
