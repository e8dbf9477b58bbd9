"""Which States an analysis takes. Whatever is left out goes into its warnings."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from networkx.utils import UnionFind

from manifold import limits, validation
from manifold.errors import InvalidInput, NotFound
from manifold.schemas.exchanges import ASSISTANT, REASONING
from manifold.schemas.literals import Policy, Site
from manifold.schemas.states import Refs, Space, State, ref_list
from manifold.storage import Storage, refs
from manifold.validation import counted


class SpaceFilter(NamedTuple):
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
    ) -> "SpaceFilter":
        return cls(
            None
            if model is None
            else storage.models.get(validation.label(model, "The model")).name,
            None if layer is None else validation.layer_number(layer),
            None if site is None else validation.one_of(site, Site, "site"),
            None if policy is None else validation.one_of(policy, Policy, "policy"),
        )

    def allows(self, space: Space) -> bool:
        return all(own in (None, its) for own, its in zip(self, space, strict=False))

    def takes(self, state: State) -> bool:
        return self.allows(state.space) and self.policy in (None, state.policy)


def seed_of(seed: object) -> int:
    return validation.whole_number(seed, "The seed", 0, 2**32 - 1)


def selected(storage: Storage, selection: Refs) -> list[State]:
    if not isinstance(selection, State | Iterable):
        raise InvalidInput(
            f"{validation.quoted(selection)} is no selection. Give refs or patterns."
        )
    if states := refs.select(storage, ref_list(selection)):
        return states
    raise InvalidInput("The selection is empty. Give a ref, or a pattern such as model/*@12.")


def in_one_space(
    storage: Storage, selection: Refs | None, wanted: SpaceFilter, warnings: list[str]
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


def only_space(fitting: set[Space], known: Iterable[Space], wanted: SpaceFilter) -> Space:
    fitting = {space for space in fitting if space.site == "residual"} or fitting
    if len(fitting) == 1:
        return next(iter(fitting))
    listed = "; ".join(map(str, sorted(fitting or known)[:12])) or "none"
    if fitting:
        raise InvalidInput(f"Several spaces fit: {listed}. Give the model and the layer.")
    if wanted.policy == "all":
        raise NotFound(f"No traces fit that. Capture with the policy all. The spaces: {listed}.")
    raise NotFound(f"No States fit that. The spaces to choose from: {listed}.")


# MERGED: Which States stand on the same prompt: across layers, and across models.


_LABEL_LENGTH = 1000
"""Long enough to hold the words in which variants differ; a display cuts it further."""

Prompt = tuple[tuple[str, str, str | None], ...]
"""Each turn's speaker, its text, and what it branches from."""


def samples(storage: Storage, states: Sequence[State]) -> dict[str, Hashable]:
    """For each State, a key that it shares with its request's or its sample's other layers."""
    details = storage.states.details(state.id for state in states)
    origins = [(state.model, state.request_id or details[state.id][0]) for state in states]
    uses = Counter((origin, state.layer) for origin, state in zip(origins, states, strict=True))
    # An origin that was given to several States of one layer says nothing of which is which.
    vague = {origin for (origin, _), count in uses.items() if count > 1}
    return {
        state.id: state.id if origin in vague else origin
        for origin, state in zip(origins, states, strict=True)
    }


def across_models(
    storage: Storage, states: Sequence[State], keys: dict[str, Hashable]
) -> dict[str, Hashable] | None:
    """Keys that the two models share, if each read the same prompts, and each prompt once."""
    prompts: dict[Hashable, Prompt] = {}
    for state in states:
        if keys[state.id] not in prompts:
            if not (prompt := prompt_of(storage, state)):
                return None
            prompts[keys[state.id]] = prompt
    read = Counter((s.model, s.layer, prompts[keys[s.id]]) for s in states)
    shared = Counter(prompt for _, prompt in {(model, prompt) for model, _, prompt in read})
    if max(read.values()) > 1 or min(shared.values()) < 2:
        return None
    return {state.id: prompts[keys[state.id]] for state in states}


def conversations(
    storage: Storage, states: Sequence[State], keys: dict[str, Hashable]
) -> dict[Hashable, Hashable]:
    """What each key is drawn with. Empty unless a conversation has several States at a layer."""
    turns = [(state, storage.turns.reply_of(state.id)) for state in states]
    held = [(state, turn.conversation) for state, turn in turns if turn]
    if len({(its, state.model, state.layer) for state, its in held}) == len(held):
        return {}
    # Paired prompts join a conversation to its counterpart under the other model.
    joined: UnionFind[Hashable] = UnionFind()
    first: dict[Hashable, Hashable] = {}
    for state, conversation in held:
        joined.union(keys[state.id], first.setdefault(conversation, keys[state.id]))
    return {key: joined[key] for key in keys.values()}


def doubts(storage: Storage, states: Sequence[State], keys: dict[str, Hashable]) -> Iterator[str]:
    """What would bias one stem: repeated prompts, or two models that read different ones."""
    prompts = {key: prompt_of(storage, s) for key, s in {keys[s.id]: s for s in states}.items()}
    read: defaultdict[int, defaultdict[str, list[Prompt]]] = defaultdict(lambda: defaultdict(list))
    for state in states:
        read[state.layer][state.model].append(prompts[keys[state.id]])
    sides = [side for models in read.values() for side in models.values()]
    if any(len(known := list(filter(None, side))) > len(set(known)) for side in sides):
        yield (
            "The stored turns show repeated prompts, which lower the distance and narrow its "
            "interval. Give a stem that holds each once."
        )
    both = [list(models.values()) for models in read.values() if len(models) == 2]
    cure = "so the ratio may show the prompts and not the models. Give a stem of shared prompts."
    if any(all(a + b) and set(a) != set(b) for a, b in both):
        yield f"The stored turns show that the models read different prompts, {cure}"
    elif uneven := [sorted(map(len, pair)) for pair in both if len(pair[0]) != len(pair[1])]:
        yield f"One model has {uneven[0][0]:,} States where the other has {uneven[0][1]:,}, {cure}"


def prompt_of(storage: Storage, state: State) -> Prompt:
    """Empty if no turns are stored, or if their text was erased."""
    if (bound := storage.turns.reply_of(state.id)) is None:
        return ()
    turns = storage.turns.of_conversation(bound.conversation)[: bound.position + 1]
    while turns and turns[-1].reply == bound.key and turns[-1].speaker in (ASSISTANT, REASONING):
        turns.pop()
    if not turns or not turns[-1].text:
        return ()
    return tuple((turn.speaker, turn.text, turn.parent) for turn in turns)


def label(storage: Storage, state: State) -> str:
    """A run's name goes to its deepest State, so the others borrow it."""
    request = storage.states.by_request(state.request_id) if state.request_id else []
    if names := [each.name for each in (state, *request) if each.name]:
        return names[0]
    prompt = prompt_of(storage, state)
    text = " ".join(prompt[-1][1].split()) if prompt else state.id[:8]
    return text if len(text) <= _LABEL_LENGTH else f"…{text[1 - _LABEL_LENGTH :]}"
