"""From what a user typed to one State, and the giving of names."""

import difflib
import re

from manifold.schemas import checks, names
from manifold.schemas.errors import Conflict, InvalidInput, NotFound
from manifold.schemas.states import Ref, State, ref_text
from manifold.storage.storage import Storage, was_removed

_AT_LAYER = re.compile(r"(.+?)\s*@\s*(-?[0-9]{1,6})", re.DOTALL)
_NAMES_SEARCHED_FOR_TYPOS = 20_000
_CANDIDATES_SHOWN = 8


def resolve(storage: Storage, ref: Ref) -> State:
    """The one State that `ref` means. Raises NotFound or Conflict rather than choose."""
    text = ref_text(ref)
    with storage.read():
        if state := lookup(storage, text):
            return state
        raise not_found(storage, text)


def lookup(storage: Storage, text: str) -> State | None:
    """Like `resolve`, without the cost of explaining a miss."""
    found = _meanings(storage, text)
    if not found and (match := _AT_LAYER.fullmatch(text)):
        found = _at_layer(storage, match[1], int(match[2]))
    return only(found, text) if found else None


def only(states: list[State], ref: str) -> State:
    distinct = list({state.id: state for state in states}.values())
    if len(distinct) == 1:
        return distinct[0]
    shown = [
        f"{state} ({state.request_id or 'no request'}, {state.policy}, {state.space})"
        for state in distinct[:_CANDIDATES_SHOWN]
    ]
    raise Conflict(
        f"{checks.quoted(ref)} fits {len(distinct)} States: {'; '.join(shown)}"
        f"{'; ...' if len(distinct) > len(shown) else '.'} Use one's id.",
        [state.id for state in distinct],
    )


def deepest(states: list[State]) -> list[State]:
    """Of each request, the States at its deepest layer; the residual before other sites."""
    depth: dict[str | None, tuple[int, bool]] = {}
    for state in sorted(states, key=_depth):
        depth[state.request_id] = _depth(state)
    return [state for state in states if _depth(state) == depth[state.request_id]]


def _depth(state: State) -> tuple[int, bool]:
    return state.layer, state.site == "residual"


def of_request(storage: Storage, states: list[State]) -> list[State]:
    """What a bare request means: its deepest layer, even once that has been removed."""
    found = deepest(states)
    for state in found:
        if (removed := max(storage.states.removed_layers(state), default=-1)) > state.layer:
            raise NotFound(
                f"The deepest State of {state.request_id}, at layer {removed}, was removed. "
                f"For another layer, add it to the ref, as in @{state.layer}."
            )
    return found


def _by_id_or_name(storage: Storage, text: str) -> list[State]:
    by_id = storage.states.by_prefix(text.lower()) if names.ID_PREFIX.fullmatch(text) else []
    return by_id + list(filter(None, [storage.states.by_name(text)]))


def _meanings(storage: Storage, text: str) -> list[State]:
    if names.FULL_ID.fullmatch(text) and (state := storage.states.by_id(text)):
        return [state]
    return _by_id_or_name(storage, text) + of_request(storage, storage.states.by_request(text))


def _at_layer(storage: Storage, base: str, layer: int) -> list[State]:
    found = _by_id_or_name(storage, base) + deepest(storage.states.by_request(base))
    if not found:
        return []
    if len({state.request_id or state.id for state in found}) > 1:
        return found
    first = found[0]
    if first.request_id:
        request = storage.states.by_request(first.request_id)
    else:
        request = storage.states.of_sample(first) or found
    siblings = [state for state in request if state.model in {s.model for s in found}]
    at_layer = deepest([state for state in siblings if state.layer == layer])
    if not at_layer:
        layers = ", ".join(map(str, sorted({state.layer for state in siblings})))
        why = ", as it was removed" if layer in storage.states.removed_layers(first) else ""
        raise NotFound(
            f"{checks.quoted(base)} has no State at layer {layer}{why}. It has: {layers}."
        )
    # A State that was picked out by its name or id keeps its policy across layers.
    same_policy = [state for state in at_layer if state.policy == first.policy]
    return same_policy if len(found) == 1 and same_policy else at_layer


def not_found(storage: Storage, text: str) -> NotFound:
    match = _AT_LAYER.fullmatch(text)
    base = match[1] if match else text
    if removed := storage.states.tombstones_called(base):
        return was_removed(str(removed[0]))
    known, key = storage.states.names(_NAMES_SEARCHED_FOR_TYPOS), names.name_key(base)
    close = difflib.get_close_matches(key, known, n=3) or [k for k in known if key in k][:3]
    suggestions = [known[candidate] for candidate in close]
    if suggestions:
        hint = f"Did you mean {' or '.join(map(repr, suggestions))}?"
    elif re.fullmatch("[0-9a-f]{1,7}", key):
        hint = "An id needs at least 8 digits."
    else:
        hint = "Give a name, an id or a request id; `manifold ls` lists them."
    return NotFound(f"No State is called {checks.quoted(text)}. {hint}", suggestions)


def give_name(storage: Storage, state: State, name: str | None) -> None:
    """Set or clear a State's name, inside a write. A name in use is never taken over."""
    if name is not None:
        name = names.valid_name(name)
        if storage.states.by_request(name) or storage.turns.replies_naming([name]):
            raise InvalidInput(f"{name!r} cannot be a name: it is a request id. Choose another.")
        holder = storage.states.by_name(name)
        if holder is not None and holder.id != state.id:
            raise Conflict(
                f"The name {name!r} belongs to {holder}. Choose another, or rename that State "
                "first.",
                [holder.id],
            )
    storage.states.set_name(state.id, name)
