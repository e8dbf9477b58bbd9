"""Select the States for an analysis, and match up those that come from the same prompt.

A function that leaves States out appends a sentence to `warnings` to say so.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from manifold import limits, validation
from manifold.backend import LocalBackend
from manifold.derive.leakage_groups import union_find
from manifold.errors import InvalidInput, NotFound
from manifold.schemas.exchanges import ASSISTANT, REASONING
from manifold.schemas.literals import Policy, Site
from manifold.schemas.states import Refs, Space, State, describe_spaces, ref_list
from manifold.schemas.tensors import Array
from manifold.schemas.where import Where, parse
from manifold.storage import Storage, filtering, refs
from manifold.store import Store
from manifold.validation import counted

_LABEL_LENGTH = 1000
"""Long enough to hold the words in which variants differ; a display cuts it further."""

_PromptTurns = tuple[tuple[str, str, str | None], ...]
"""Each turn's speaker, its text, and what it branches from."""


class SpaceFilter(NamedTuple):
    """The model, layer, site, policy and metadata that a caller asked for. None matches any."""

    model: str | None
    layer: int | None
    site: Site | None
    policy: Policy | None
    where: Where

    @classmethod
    def parse(
        cls,
        storage: Storage,
        model: str | None,
        layer: int | None,
        site: Site | None,
        policy: Policy | None,
        where: Where,
    ) -> "SpaceFilter":
        """Validate a caller's arguments, and resolve the model's name."""
        return cls(
            None if model is None else resolve_model(storage, model),
            None if layer is None else validation.layer_number(layer),
            None if site is None else validation.one_of(site, Site, "site"),
            None if policy is None else validation.one_of(policy, Policy, "policy"),
            where,
        )

    def matches_space(self, space: Space) -> bool:
        return all(asked in (None, actual) for asked, actual in zip(self, space, strict=False))

    def kept(self, storage: Storage) -> Array | None:
        """Return the seqs that `where` keeps in the spaces that match, or None without a filter."""
        model = None if self.model is None else storage.models.get(self.model).key
        spaces = storage.models.space_keys_at(model, self.layer, self.site)
        return filtering.seqs(storage, parse(self.where), spaces)

    def matches(self, state: State) -> bool:
        return self.matches_space(state.space) and self.policy in (None, state.policy)


def store_on(local: LocalBackend) -> Store:
    """Wrap a backend for the analyses. A Store with a new one would build each index again."""
    return Store(local.storage, local)


def resolve_model(storage: Storage, model: str) -> str:
    """Return the store's own name for a model that the caller named."""
    return storage.models.get(validation.label(model, "The model")).name


def check_seed(seed: object) -> int:
    return validation.whole_number(seed, "The seed", 0, 2**32 - 1)


def selection_terms(selection: Refs) -> list[str]:
    """Return a caller's selection as text."""
    if not isinstance(selection, State | Iterable):
        raise InvalidInput(
            f"{validation.quoted(selection)} is no selection. Give refs or patterns."
        )
    return ref_list(selection)


def resolve_selection(storage: Storage, selection: Refs, where: Where) -> list[State]:
    """Return the States that refs and patterns select, and refuse an empty selection."""
    if states := refs.select(storage, selection_terms(selection), where=where):
        return states
    raise InvalidInput("The selection is empty. Give a ref, or a pattern such as model/*@12.")


def select_one_space(
    storage: Storage, selection: Refs | None, space_filter: SpaceFilter, warnings: list[str]
) -> list[State]:
    """Return the States of the only space that matches, in order of arrival or of selection."""
    if selection is not None:
        given = resolve_selection(storage, selection, space_filter.where)
        fitting = [state for state in given if space_filter.matches(state)]
        space = pick_space({s.space for s in fitting}, {s.space for s in given}, space_filter)
        return [state for state in fitting if state.space == space]

    def ids_in(space: Space) -> list[str]:
        row = storage.models.space(storage.models.get(space.model), space.layer, space.site)
        assert row is not None
        return storage.states.pool_of(row.key, kept, traces_only=space_filter.policy == "all")

    occupied, kept = storage.models.occupied_spaces(), space_filter.kept(storage)
    is_narrowed = space_filter.policy == "all" or kept is not None
    spaces = {
        s for s in occupied if space_filter.matches_space(s) and (not is_narrowed or ids_in(s))
    }
    ids = ids_in(space := pick_space(storage.models.default_spaces(spaces), occupied, space_filter))
    if not ids:
        raise NotFound(f"Only experiments have States in {space}. Select experiment/TITLE.")
    if len(ids) > limits.SELECTED:
        warnings.append(f"This is a sample: {limits.SELECTED:,} of the {len(ids):,} States.")
        ids = sorted(ids)[: limits.SELECTED]
    if states := [state for state in storage.states.by_ids(ids) if space_filter.matches(state)]:
        return states
    raise NotFound(
        f"No State in {space} has the policy {space_filter.policy}. Leave the policy out."
    )


def keep_one_site_and_policy(
    states: Sequence[State],
    warnings: list[str],
    preferred: Sequence[Policy] = (),
    options: str = "the site or the policy",
) -> list[State]:
    """Keep only the States of one site and policy, since those cannot be mixed.

    The first `preferred` policy that is present wins. Otherwise the choice goes to what the most
    models have, then the residual, then one-row States before traces, and then the commonest.
    `options` names the arguments with which the caller can choose for themselves.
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


def keep_if(
    states: Sequence[State], keep: Callable[[State], bool], reason: str, warnings: list[str]
) -> list[State]:
    """Filter the States, and warn of how many were left out for `reason`."""
    kept = [state for state in states if keep(state)]
    if len(kept) < len(states):
        warnings.append(f"Left out {counted(len(states) - len(kept), 'State')}: {reason}.")
    return kept


def drop_flagged(states: Sequence[State], warnings: list[str]) -> list[State]:
    return keep_if(states, lambda state: not state.flag, "zero or overflowing", warnings)


def sample_states(states: Sequence[State], limit: int, warnings: list[str]) -> list[State]:
    """Keep at most `limit` States, and no more values than an analysis may read.

    Ids are hashes, so the lowest are a fair sample.
    """
    lowest = sorted(states, key=lambda state: state.id)[:limit]
    sizes = accumulate(state.rows * state.width for state in lowest)
    fit = max(1, sum(size <= limits.GEOMETRY_VALUES for size in sizes))
    if fit < len(states):
        warnings.append(f"This is a sample: {fit:,} of the {len(states):,} States.")
    kept = {state.id for state in lowest[:fit]}
    return [state for state in states if state.id in kept]


def pick_space(
    fitting: Collection[Space], known: Iterable[Space], space_filter: SpaceFilter
) -> Space:
    """Return the one space in `fitting`, preferring the residual. An error lists `known`."""
    fitting = {space for space in fitting if space.site == "residual"} or fitting
    if len(fitting) == 1:
        return next(iter(fitting))
    if fitting:
        listed = "; ".join(map(str, sorted(fitting)[:12]))
        raise InvalidInput(f"Several spaces fit: {listed}. Give the model and the layer.")
    listed = describe_spaces(sorted(set(known))) or "none"
    if space_filter.where:
        raise NotFound(f"No States fit that filter there. The spaces to choose from: {listed}.")
    if space_filter.policy == "all":
        raise NotFound(
            f"No traces fit that. Choose another layer, or capture with the policy `all`. The "
            f"spaces: {listed}."
        )
    raise NotFound(f"No States fit that. The spaces to choose from: {listed}.")


def sample_keys(storage: Storage, states: Sequence[State]) -> dict[str, Hashable]:
    """Map each State's id to a key that it shares with its request's or sample's other layers."""
    details = storage.states.details(state.id for state in states)
    origins = [(state.model, state.request_id or details[state.id][0]) for state in states]
    uses = Counter((origin, state.layer) for origin, state in zip(origins, states, strict=True))
    # An origin that was given to several States of one layer says nothing of which is which.
    ambiguous = {origin for (origin, _), count in uses.items() if count > 1}
    return {
        state.id: state.id if origin in ambiguous else origin
        for origin, state in zip(origins, states, strict=True)
    }


def paired_keys(
    storage: Storage, states: Sequence[State], keys: dict[str, Hashable]
) -> dict[str, Hashable] | None:
    """Map each State's id to a key that it shares with the other model's State of its prompt.

    Returns None unless the stored turns show that both models read the same prompts, each once.
    """
    prompts: dict[Hashable, _PromptTurns] = {}
    for state in states:
        if keys[state.id] not in prompts:
            if not (prompt := _prompt_of(storage, state)):
                return None
            prompts[keys[state.id]] = prompt
    read = Counter((s.model, s.layer, prompts[keys[s.id]]) for s in states)
    shared = Counter(prompt for _, prompt in {(model, prompt) for model, _, prompt in read})
    if max(read.values()) > 1 or min(shared.values()) < 2:
        return None
    return {state.id: prompts[keys[state.id]] for state in states}


def conversation_keys(
    storage: Storage, states: Sequence[State], keys: dict[str, Hashable]
) -> dict[Hashable, Hashable]:
    """Map each key to its conversation, so that a bootstrap can resample whole ones.

    The result is empty unless a conversation has several States at one layer.
    """
    turns = [(state, storage.turns.reply_of(state.id)) for state in states]
    recorded = [(state, turn.conversation) for state, turn in turns if turn]
    if len({(chat, state.model, state.layer) for state, chat in recorded}) == len(recorded):
        return {}
    # Paired prompts join a conversation to its counterpart under the other model.
    joined = union_find()
    first: dict[Hashable, Hashable] = {}
    for state, conversation in recorded:
        joined.union(keys[state.id], first.setdefault(conversation, keys[state.id]))
    return {key: joined[key] for key in keys.values()}


def bias_warnings(
    storage: Storage, states: Sequence[State], keys: dict[str, Hashable]
) -> Iterator[str]:
    """Warn of what would bias a stem: repeated prompts, or two models that read different ones."""
    prompts = {key: _prompt_of(storage, s) for key, s in {keys[s.id]: s for s in states}.items()}
    by_layer: defaultdict[int, defaultdict[str, list[_PromptTurns]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for state in states:
        by_layer[state.layer][state.model].append(prompts[keys[state.id]])
    sides = [side for models in by_layer.values() for side in models.values()]
    if any(len(known := list(filter(None, side))) > len(set(known)) for side in sides):
        yield (
            "The stored turns show repeated prompts, which lower the distance and narrow its "
            "interval. Give a stem that holds each once."
        )
    both = [list(models.values()) for models in by_layer.values() if len(models) == 2]
    advice = "so the ratio may show the prompts and not the models. Give a stem of shared prompts."
    if any(all(a + b) and set(a) != set(b) for a, b in both):
        yield f"The stored turns show that the models read different prompts, {advice}"
    elif uneven := [sorted(map(len, pair)) for pair in both if len(pair[0]) != len(pair[1])]:
        fewer, more = uneven[0]
        yield f"One model has {fewer:,} States where the other has {more:,}, {advice}"


def _prompt_of(storage: Storage, state: State) -> _PromptTurns:
    """Return the turns that led to a State: none if they were not stored, or were erased."""
    if (reply := storage.turns.reply_of(state.id)) is None:
        return ()
    before = storage.turns.of_conversation(reply.conversation)[: reply.position]
    turns = [turn for turn in before if turn.reply != reply.reply] + storage.turns.of_state(
        state.id
    )
    while turns and turns[-1].reply == reply.reply and turns[-1].speaker in (ASSISTANT, REASONING):
        turns.pop()
    if not turns or not turns[-1].text:
        return ()
    return tuple((turn.speaker, turn.text, turn.parent) for turn in turns)


def display_label(storage: Storage, state: State) -> str:
    """Return a State's name, or else its prompt, or else the start of its id.

    A run's name goes to its deepest State, so the run's other States borrow it.
    """
    request = storage.states.by_request(state.request_id) if state.request_id else []
    if names := [each.name for each in (state, *request) if each.name]:
        return names[0]
    prompt = _prompt_of(storage, state)
    text = " ".join(prompt[-1][1].split()) if prompt else state.id[:8]
    return text if len(text) <= _LABEL_LENGTH else f"…{text[1 - _LABEL_LENGTH :]}"
