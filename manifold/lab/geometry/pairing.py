"""Which States stand on the same prompt: across layers, and across models."""

from collections import Counter
from collections.abc import Hashable, Sequence

from manifold.schemas.exchanges import REASONER, REPLIER
from manifold.schemas.states import State
from manifold.storage import Storage

_LABEL_LENGTH = 60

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
