"""Erase a State's tensor and text from the disk, and then search the store for what remains.

Before the content is deleted, a few short samples of it ("needles") are taken for that search.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import get_args

from manifold.errors import Conflict, Damaged
from manifold.ingest import manual_edits
from manifold.schemas.erasure import Erasure
from manifold.schemas.states import Ref, State, ref_text
from manifold.storage import Storage, browse, refs, scrubbing
from manifold.storage.catalog.artifacts import ArtifactKind
from manifold.storage.catalog.states import Tombstone
from manifold.validation import counted

_NEEDLE_BYTES = 32
_MIN_DISTINCT_BYTES = 10
"""A needle with fewer distinct bytes, such as a run of zeros, would be found anywhere."""
_NAMES_SHOWN = 8


def erase(storage: Storage, ref: Ref) -> Erasure:
    """Erase a State, even one that was removed earlier, with the text of its reply and prompts."""
    needles: set[bytes] = set()
    remains: list[str] = []
    with storage.write():
        if state := refs.lookup(storage, ref_text(ref)):
            _sample_tensor(storage, state, needles, remains)
            manual_edits.remove(storage, state)
        tombstone = _find_tombstone(storage, state or ref)
        storage.erasures.mark_states([tombstone.id])
        turns = storage.turns.by_keys(sorted(set(storage.turns.bound_to([tombstone.id]))))
        if turns:
            storage.erasures.erase_text([turn.key for turn in turns])
            _drop_prompt_tokens(storage, [turn.key for turn in turns])
        for turn in turns:
            _sample_text(storage, turn.text, needles, remains)
        siblings = storage.states.by_request(tombstone.request_id) if tombstone.request_id else []
    scrubbing.scrub(storage, [tombstone.space])
    remains += [
        f"{path} still holds some of its bytes. Delete that file if you can spare it."
        for path in scrubbing.files_containing(storage, needles)
    ]
    notes = [_backup_note(storage)]
    if kinds := [kind for kind in get_args(ArtifactKind) if storage.artifacts.all(kind)]:
        notes.append(f"Any {' or '.join(kinds)} that was made from it is unchanged.")
    if siblings:
        notes.append(
            f"Its request keeps {counted(len(siblings), 'State')}: {_short_list(siblings)}."
        )
    return Erasure(
        state=tombstone.id,
        states=[tombstone.id],
        turns=len(turns),
        remains=[*dict.fromkeys(remains)],
        notes=notes,
    )


def erase_conversation(storage: Storage, conversation: str) -> Erasure:
    """Erase every turn of a conversation, and every State that was captured on it."""
    needles: set[bytes] = set()
    remains: list[str] = []
    with storage.write():
        turns = browse.conversation_rows(storage, conversation)
        keys = [turn.key for turn in turns]
        states = storage.turns.bound_states(keys)
        storage.erasures.erase_text(keys)
        _drop_prompt_tokens(storage, keys)
        for turn in turns:
            _sample_text(storage, turn.text, needles, remains)
    for state in states:
        erase(storage, state)
    scrubbing.scrub(storage, [])
    remains += scrubbing.files_containing(storage, needles)
    notes = [_backup_note(storage)]
    return Erasure(state=None, states=states, turns=len(turns), remains=remains, notes=notes)


def _find_tombstone(storage: Storage, ref: Ref) -> Tombstone:
    found = storage.states.tombstones_by_ref(ref_text(ref))
    if not found:
        raise refs.not_found(storage, ref_text(ref))
    if len(found) > 1:
        raise Conflict(
            f"That fits {len(found)} removed States: {_short_list(found)}. Erase each by its id.",
            [each.id for each in found],
        )
    return found[0]


def _sample_tensor(storage: Storage, state: State, needles: set[bytes], remains: list[str]) -> None:
    """Add needles for a State's tensor, or add to `remains` if other States have its values."""
    (location,) = storage.tensor_locations.by_seqs([storage.vector_ref(state).seq])
    if duplicates := storage.tensor_locations.duplicates(location):
        others = storage.states.by_ids([duplicate.id for duplicate in duplicates])
        remains.append(
            f"Other States have the same values: {_short_list(others)}. Erase those too."
        )
        return
    with suppress(Damaged):
        (vector,) = storage.vectors(storage.models.by_key(location.model), [location])
        high_halves = vector.view("<u2")[1::2]  # The form that the search cache stores.
        for data in (vector.tobytes(), high_halves.tobytes(), *storage.tensor_bytes([location])):
            needles.update(_needles(data))


def _sample_text(storage: Storage, text: str, needles: set[bytes], remains: list[str]) -> None:
    """Add needles for a turn's text, and add to `remains` if other turns hold the same text."""
    pieces = list(_needles(text.encode()))
    if pieces and (others := _turns_containing(storage, text)):
        labels = _short_list(map(storage.turns.label, others))
        remains.append(f"Other turns hold the same text: {labels}. Erase their States too.")
    for piece in pieces:  # A phrase that another turn happens to share proves nothing.
        if not _turns_containing(storage, piece.decode(errors="ignore")):
            needles.add(piece)


def _needles(data: bytes) -> Iterator[bytes]:
    """Yield samples from the start, middle and end, since a file may hold the data in parts."""
    for start in {0, len(data) // 8 * 4, max(0, len(data) - _NEEDLE_BYTES)}:
        if len(set(piece := data[start : start + _NEEDLE_BYTES])) >= _MIN_DISTINCT_BYTES:
            yield piece


def _turns_containing(storage: Storage, text: str) -> list[int]:
    return [int(key) for key, held in storage.erasures.contents("turn") if text.encode() in held]


def _drop_prompt_tokens(storage: Storage, turns: list[int]) -> None:
    for reply in storage.erasures.recorded(_replies_after(storage, turns)):
        storage.erasures.drop_tokens({t.key for t in storage.turns.with_prompts(reply)} - {reply})
    storage.turns.chunks.delete_unused()


def _replies_after(storage: Storage, turns: list[int]) -> list[int]:
    """Return every reply that had these turns in its history, across branches."""
    found: set[int] = set()
    while turns:
        requests = [request for turn in turns for request in storage.turns.requests(turn)]
        requests += [c.request_id for each in requests for c in storage.turns.captured_states(each)]
        later = {*storage.turns.following(turns), *storage.turns.replies_branching_from(requests)}
        turns = list(later - found)
        found |= later
    return list(found)


def _backup_note(storage: Storage) -> str:
    urls = [remote.url for remote in storage.revisions.remotes()]
    known = f", such as the snapshots at {_short_list(urls)}," if urls else ""
    return f"Backups{known} and the files that it was ingested from still hold a copy."


def _short_list(items: Iterable[object]) -> str:
    names = list(map(str, items))
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
