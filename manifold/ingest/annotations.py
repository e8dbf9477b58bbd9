"""Changing the labels of stored States: by hand, and when a State is added again."""

from collections.abc import Sequence
from itertools import groupby

from manifold import validation
from manifold.errors import Conflict, InvalidInput
from manifold.schemas import metadata
from manifold.schemas.metadata import Changes
from manifold.schemas.states import StateDraft
from manifold.schemas.where import Where
from manifold.storage import Storage, refs


def annotate(
    storage: Storage, selection: Sequence[str] | None, where: Where, labels: Changes | list[Changes]
) -> int:
    """Set or remove labels of the selected States in one commit, and count those that changed.

    A list has the labels of each State, in the order of the selection.
    """
    is_for_each = isinstance(labels, list)
    rows = [metadata.checked(row) for row in (labels if isinstance(labels, list) else [labels])]
    if not any(rows):
        raise InvalidInput("There is nothing to change. Give a key and its value.")
    with storage.write():
        ids = refs.select_ids(storage, selection, where)
        if is_for_each and len(rows) != len(ids):
            raise InvalidInput(
                f"There are labels for {validation.counted(len(rows), 'State')}, and the selection "
                f"has {len(ids):,}. Give a value for each, in the order of `select`. To store an "
                "array as one value, pass it as a list."
            )
        changes = dict(zip(ids, rows if is_for_each else rows * len(ids), strict=True))
        for keys, group in groupby(ids, lambda state_id: changes[state_id].keys()):
            storage.labels.mark_annotated(group, keys)
        return storage.labels.update(changes)


def fill_in(storage: Storage, drafts: Sequence[StateDraft]) -> None:
    """Give stored States the text and labels that they lack, from drafts of the same States.

    A key that the user has annotated stays as it is. Any other difference raises Conflict.
    """
    given = {d.id: d.payload for d in drafts if d.payload.metadata or d.payload.text is not None}
    if not given:
        return
    stored, annotated = storage.labels.of(given), storage.labels.annotated(given)
    changes, texts = {}, {}
    for state_id, payload in given.items():
        text, own = stored[state_id].text, stored[state_id].metadata
        if payload.text is not None and text is None:
            texts[state_id] = payload.text
        elif payload.text not in (None, text):
            raise _conflict(state_id, "the text", text, payload.text, "`remove` it first")
        new = {k: v for k, v in payload.metadata.items() if k not in annotated[state_id]}
        for key, value in new.items():
            if not metadata.same(own.get(key, value), value):
                raise _conflict(state_id, repr(key), own[key], value, "use `annotate`")
        changes[state_id] = new
    storage.labels.update(changes)
    storage.labels.add_texts(texts)


def _conflict(state_id: str, what: str, stored: object, given: object, cure: str) -> Conflict:
    return Conflict(
        f"This tensor and origin are stored as {state_id[:8]}, where {what} is "
        f"{validation.quoted(stored)} and not {validation.quoted(given)}. To change that, {cure}; "
        "to keep both, give another origin.",
        [state_id],
    )
