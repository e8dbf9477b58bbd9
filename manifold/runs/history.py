"""`store.history`: the messages that led to a State or a turn, or an error if any is in doubt."""

import difflib
import re
from collections.abc import Iterable

from manifold import validation
from manifold.codecs import chat
from manifold.errors import Conflict, NoAncestry, NotFound
from manifold.lineage import ancestry
from manifold.lineage.gc_pause import gc_paused
from manifold.runs import prompts
from manifold.runs.prompts import Continuation
from manifold.schemas.exchanges import ASSISTANT
from manifold.schemas.scopes import Viewer
from manifold.schemas.states import Ref, State, ref_text
from manifold.schemas.turns import History
from manifold.storage import Storage, checkpoints, refs, scopes
from manifold.storage.catalog.edges import EdgeRow
from manifold.storage.catalog.turns import TurnRow

TURN_LABEL = re.compile(r"(.+)#([0-9]{1,18})", re.DOTALL)
_CANDIDATES_SHOWN = 8


def read(storage: Storage, ref: Ref, viewer: Viewer | None) -> History:
    """Return the messages up to what a ref means. `Store.history` documents the errors."""
    text = ref_text(ref)
    with storage.read():
        state = refs.lookup(storage, text, viewer)
        if (saved := checkpoints.lookup(storage, text, viewer)) is None:
            turn = _reply_of(storage, state) if state else find_turn(storage, text, viewer)
            return of_turn(storage, turn)
        if (state and storage.turns.reply_of(state.id)) or _matching_turns(storage, text, viewer):
            raise Conflict(
                f"{validation.quoted(text)} fits both a turn and the checkpoint {saved.id[:8]}. "
                "Give the id of the one that you mean.",
                [saved.id],
            )
        compact = None if saved.is_exact else saved.id
        return of_key(storage, saved.turn).model_copy(update={"compact": compact})


def of_key(storage: Storage, key: int) -> History:
    """Return the messages up to the turn with this key."""
    with storage.read():
        for turn in storage.turns.by_keys([key]):
            return of_turn(storage, turn)
    raise NotFound(f"No turn has the key {key}, so it was forgotten. Go on from another.")


@gc_paused()
def of_turn(storage: Storage, turn: TurnRow) -> History:
    """Return the messages up to a turn. Call it inside a read."""
    label, found = storage.turns.label(turn.key), prompts.up_to(storage, turn)
    if not found.is_whole:
        raise NoAncestry(
            f"Part of what came before {label} is not in the store: it was forgotten or never "
            "recorded, or its `parent` fits no turn. Ingest that conversation, or go on from "
            "another State."
        )
    if is_erased(storage, found):
        raise NoAncestry(f"The history of {label} has an erased turn. Go on from before that.")
    _require_uncut(storage, turn, label)
    messages = chat.to_messages((role(each.turn), each.turn.text) for each in found.messages)
    scope = storage.conversations.scope_of(turn.conversation)
    return History(messages=messages, turn=turn.record(), key=turn.key, scope=scope)


def is_erased(storage: Storage, history: Continuation) -> bool:
    """Return whether any of these messages has lost its words."""
    return bool(storage.erasures.among(each.piece.turn for each in history.messages))


def role(turn: TurnRow) -> str:
    """Return a turn's role in a chat. Of speakers with names, the one who replies is the model."""
    speaker = turn.speaker.casefold()
    if speaker in chat.MODEL_SPEAKERS:
        return ASSISTANT
    if speaker in chat.PROMPT_SPEAKERS:
        return "user" if speaker == "human" else speaker
    return ASSISTANT if turn.reply == turn.key else "user"


def _reply_of(storage: Storage, state: State) -> TurnRow:
    """Return a State's own turn, if every turn edge above the State can be followed."""
    if (turn := storage.turns.reply_of(state.id)) is None:
        raise NoAncestry(
            f"No conversation is recorded for {state}, so it has no history. Ingest a transcript "
            "that names its request."
        )
    if state.ancestry != "broken":  # Any gap above a State breaks its ancestry.
        return turn
    for edge, is_followed in storage.edges.reachable(state.id, "up", ["turn"]):
        if not is_followed and not _lacks_only_a_capture(storage, edge):
            gap = ancestry.explain_gap(storage, edge, "up")
            raise NoAncestry(
                f"The history of {state} has a gap: {gap.missing} {gap.reason}. To go by the "
                f"stored turns alone, ask for {storage.turns.label(turn.key)}."
            )
    return turn


def _lacks_only_a_capture(storage: Storage, edge: EdgeRow) -> bool:
    """Return whether a gap is a reply that left no State, before a request that Manifold saw."""
    child = storage.turns.reply_of(edge.child)
    if (exchange := storage.exchanges.of_turn(child.key) if child else None) is None:
        return False
    # A branch names the request that it resumed, which resolves only once that has a State.
    is_resumed = edge.gap == "unresolved" and exchange.resumes is not None
    return is_resumed or edge.gap in ("late", "unrecorded")


def find_turn(storage: Storage, text: str, viewer: Viewer | None) -> TurnRow:
    """Find the turn that a reply's id, a turn's id or a label such as `chat#4` means."""
    if scopes.visible(storage, storage.states.tombstones_by_ref(text), viewer):
        raise refs.not_found(storage, text, viewer)
    turns = _matching_turns(storage, text, viewer)
    if not turns:
        raise _not_found(storage, text, viewer)
    if len(turns) > 1:
        labels = [storage.turns.label(turn.key) for turn in turns[:_CANDIDATES_SHOWN]]
        raise Conflict(
            f"{validation.quoted(text)} fits {len(turns):,} turns. Name one, such as {labels[0]}.",
            labels,
        )
    return turns[0]


def turn_of(storage: Storage, text: str, viewer: Viewer | None) -> TurnRow | None:
    """Return the turn that a ref means, whatever came before it. A State may have none."""
    state = refs.lookup(storage, text, viewer)
    return storage.turns.reply_of(state.id) if state else find_turn(storage, text, viewer)


def _not_found(storage: Storage, text: str, viewer: Viewer | None) -> NotFound:
    """Build the error for a ref that fits nothing, by the kind of thing that it seems to mean."""
    quoted, match = validation.quoted(text), TURN_LABEL.fullmatch(text)
    label = match[1] if match else text
    name = storage.conversations.known_as(label, viewer) if viewer else label
    if name and (keys := storage.conversations.turn_keys(name)):
        last = f"{label}#{len(keys)}"
        return NotFound(
            f"{quoted} is no turn. The last of that conversation is {validation.quoted(last)}.",
            [last],
        )
    saved = checkpoints.visible(storage, [c for c in storage.checkpoints.all() if c.name], viewer)
    if close := difflib.get_close_matches(text, {str(row.name) for row in saved}, n=1):
        return NotFound(
            f"No State, turn or checkpoint is called {quoted}. Did you mean the checkpoint "
            f"{close[0]!r}?",
            close,
        )
    return refs.not_found(storage, text, viewer)


def _matching_turns(storage: Storage, text: str, viewer: Viewer | None) -> list[TurnRow]:
    keys = [row.own_turn for row in storage.exchanges.of_requests([text])]
    keys = keys or [turn for turn, _ in storage.turns.replies_for_requests([text])]
    found = [*storage.turns.by_keys(keys), *storage.turns.with_id(text)]
    if match := TURN_LABEL.fullmatch(text):
        name = storage.conversations.known_as(match[1], viewer) if viewer else match[1]
        found += filter(None, [storage.turns.at(name, int(match[2]) - 1) if name else None])
    return visible(storage, found, viewer)


def visible(storage: Storage, turns: Iterable[TurnRow], viewer: Viewer | None) -> list[TurnRow]:
    """Keep the turns that a caller sees, each once."""
    by_key = {turn.key: turn for turn in turns}
    if viewer is None:
        return list(by_key.values())
    scope_of = storage.conversations.scopes_of(by_key)
    return [by_key[key] for key in sorted(scope_of) if scope_of[key] == viewer.scope]


def _require_uncut(storage: Storage, turn: TurnRow, label: str) -> None:
    """Raise NoAncestry if the user has cut an edge between two replies of a turn's line."""
    if not storage.edges.has_cuts():
        return
    keys = [
        key
        for name, end in storage.conversations.line(turn.key).items()
        for key in storage.conversations.turn_keys(name)[: end + 1]
    ]
    states = storage.turns.bound_states(keys)
    if not (cuts := storage.edges.cuts(states)):
        return
    # An edge to a reply that has no State names its request, or its turn.
    parents = {*states, *map(storage.turns.label, keys)}
    parents.update(request for key in keys for request in storage.turns.requests(key))
    for child, parent in cuts:
        if parent in parents:
            raise NoAncestry(
                f"The history of {label} ends at a cut edge, above {child[:8]}. Go on from before "
                "that, or ingest its transcript with --restore."
            )
