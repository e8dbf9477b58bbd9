"""Which States an analysis takes. Whatever is left out goes into its warnings."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from manifold.schemas import checks, limits
from manifold.schemas.checks import counted
from manifold.schemas.errors import InvalidInput, NotFound
from manifold.schemas.states import Refs, Space, State, ref_list
from manifold.schemas.words import Policy, Site
from manifold.storage import Storage, selections


class Wanted(NamedTuple):
    """None leaves a part open."""

    model: str | None
    layer: int | None
    site: Site | None
    policy: Policy | None

    @classmethod
    def of(
        cls,
        storage: Storage,
        model: str | None,
        layer: int | None,
        site: Site | None,
        policy: Policy | None,
    ) -> "Wanted":
        return cls(
            None if model is None else storage.models.get(checks.label(model, "The model")).name,
            None if layer is None else checks.layer_number(layer),
            None if site is None else checks.one_of(site, Site, "site"),
            None if policy is None else checks.one_of(policy, Policy, "policy"),
        )

    def allows(self, space: Space) -> bool:
        return all(own in (None, its) for own, its in zip(self, space, strict=False))

    def takes(self, state: State) -> bool:
        return self.allows(state.space) and self.policy in (None, state.policy)


def seed_of(seed: object) -> int:
    return checks.whole_number(seed, "The seed", 0, 2**32 - 1)


def selected(storage: Storage, selection: Refs) -> list[State]:
    if not isinstance(selection, State | Iterable):
        raise InvalidInput(f"{checks.quoted(selection)} is no selection. Give refs or patterns.")
    if states := selections.select(storage, ref_list(selection)):
        return states
    raise InvalidInput("The selection is empty. Give a ref, or a pattern such as model/*@12.")


def in_one_space(
    storage: Storage, selection: Refs | None, wanted: Wanted, warnings: list[str]
) -> list[State]:
    """The States of the only space that fits, in order of arrival or of selection."""
    if selection is not None:
        given = selected(storage, selection)
        fitting = [state for state in given if wanted.takes(state)]
        space = only_space({s.space for s in fitting}, {s.space for s in given}, wanted)
        return [state for state in fitting if state.space == space]

    def ids_in(space: Space) -> list[str]:
        row = storage.models.space(storage.models.get(space.model), space.layer, space.site)
        assert row is not None
        states = storage.states
        return states.traces_in(row.key) if wanted.policy == "all" else states.ids_in([row.key])

    occupied = storage.models.occupied_spaces()
    spaces = {s for s in occupied if wanted.allows(s) and (wanted.policy != "all" or ids_in(s))}
    ids = ids_in(space := only_space(spaces, occupied, wanted))
    if len(ids) > limits.SELECTED:
        warnings.append(f"This is a sample: {limits.SELECTED:,} of the {len(ids):,} States.")
        ids = sorted(ids)[: limits.SELECTED]
    if states := [state for state in storage.states.by_ids(ids) if wanted.takes(state)]:
        return states
    raise NotFound(f"No State in {space} has the policy {wanted.policy}. Leave the policy out.")


def of_one_kind(
    states: Sequence[State],
    warnings: list[str],
    preferred: Sequence[Policy] = (),
    options: str = "the site or the policy",
) -> list[State]:
    """One site and one policy: the residual's commonest, and traces only if there is no other.

    The first of the `preferred` policies that is present comes before all that.
    """
    counts = Counter((state.site, state.policy) for state in states)
    models = Counter(kind[1:] for kind in {(s.model, s.site, s.policy) for s in states})
    kinds = [kind for policy in preferred for kind in counts if kind[1] == policy][:1] or counts
    kept = min(kinds, key=lambda k: (-models[k], k[0] != "residual", k[1] == "all", -counts[k], k))
    if others := [f"{n:,} {' '.join(kind)}" for kind, n in counts.items() if kind != kept]:
        warnings.append(
            f"Sites and policies are not mixed. This takes {' '.join(kept)}, and leaves out "
            f"{', '.join(others)}. Give {options} to choose."
        )
    return [state for state in states if (state.site, state.policy) == kept]


def keeping(
    states: Sequence[State], keep: Callable[[State], bool], why: str, warnings: list[str]
) -> list[State]:
    kept = [state for state in states if keep(state)]
    if len(kept) < len(states):
        warnings.append(f"Left out {counted(len(states) - len(kept), 'State')}: {why}.")
    return kept


def unflagged(states: Sequence[State], warnings: list[str]) -> list[State]:
    return keeping(states, lambda state: not state.flag, "zero or overflowing", warnings)


def sample(states: Sequence[State], most: int, warnings: list[str]) -> list[State]:
    """As many as may be read. Ids are hashes, so the lowest are a fair sample."""
    lowest = sorted(states, key=lambda state: state.id)[:most]
    sizes = accumulate(state.rows * state.width for state in lowest)
    fit = max(1, sum(size <= limits.GEOMETRY_VALUES for size in sizes))
    if fit < len(states):
        warnings.append(f"This is a sample: {fit:,} of the {len(states):,} States.")
    kept = {state.id for state in lowest[:fit]}
    return [state for state in states if state.id in kept]


def only_space(fitting: set[Space], known: Iterable[Space], wanted: Wanted) -> Space:
    fitting = {space for space in fitting if space.site == "residual"} or fitting
    if len(fitting) == 1:
        return next(iter(fitting))
    listed = "; ".join(map(str, sorted(fitting or known)[:12])) or "none"
    if fitting:
        raise InvalidInput(f"Several spaces fit: {listed}. Give the model and the layer.")
    if wanted.policy == "all":
        raise NotFound(f"No traces fit that. Capture with the policy all. The spaces: {listed}.")
    raise NotFound(f"No States fit that. The spaces to choose from: {listed}.")
