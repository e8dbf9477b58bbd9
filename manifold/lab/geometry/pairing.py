"""Which States stand on the same prompt: across layers, and across models."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from networkx.utils import UnionFind

from manifold.schemas.exchanges import REASONER, REPLIER
from manifold.schemas.states import State
from manifold.storage import Storage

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
    while turns and turns[-1].reply == bound.key and turns[-1].speaker in (REPLIER, REASONER):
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
