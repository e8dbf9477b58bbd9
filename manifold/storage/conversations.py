"""List conversations, name new ones, and assign them to scopes."""

from collections.abc import Sequence
from typing import NamedTuple

from manifold import limits, validation
from manifold.errors import Conflict
from manifold.schemas.scopes import Viewer
from manifold.schemas.turns import Conversation, ConversationPage
from manifold.storage import browse, scopes
from manifold.storage.storage import Storage

_SUFFIX_LENGTH = 16


class NewName(NamedTuple):
    name: str
    label: str | None
    """The name that was asked for, if its scope is to know the conversation by that."""


def page(
    storage: Storage, viewer: Viewer | None, after: str | None, limit: int
) -> ConversationPage:
    """Return a page of conversations, beginning with the one that got a turn last."""
    limit = validation.whole_number(limit, "The page size", 1, limits.PAGE)
    before = 2**63 - 1 if after is None else browse.parse_cursor(after)
    with storage.read():
        ends = storage.conversations.newest(viewer, before, limit + 1)
        return ConversationPage(
            conversations=storage.conversations.describe(ends[:limit]),
            total=storage.conversations.count(viewer),
            next=str(ends[limit - 1]) if len(ends) > limit else None,
        )


def new_name(storage: Storage, label: str, scope: str | None) -> NewName:
    """Choose an unused name for a conversation that its caller calls `label`.

    A scope's second one of that name is `label~2`. If another scope has it, it is `label@scope`.
    """
    own = storage.conversations.known_as(label, Viewer(scope))
    stem = own or label
    is_taken = storage.turns.at(label, 0) is not None
    if not own and (is_taken or storage.erasures.forgotten_scope(label) not in (None, scope)):
        stem = f"{label}@{scope or 'unscoped'}"[: limits.LABEL_LENGTH - _SUFFIX_LENGTH]
    name, number = stem, 1
    while storage.turns.at(name, 0):
        number += 1
        name = f"{stem}~{number}"
    return NewName(name, None if own or name == label else label)


def set_scope(
    storage: Storage, names: Sequence[str], scope: str, *, replace: bool
) -> list[Conversation]:
    """Put conversations in a scope, each with its whole tree of branches. Returns them all."""
    validation.label(scope, "A scope")
    with storage.write():
        trees = {_tree_of(storage, name) for name in names}
        rows = storage.conversations.in_trees(trees)
        moved = [row for row in rows if row.scope != scope]
        for row in moved:
            if row.scope is not None and not replace:
                raise Conflict(
                    f"The conversation {validation.quoted(row.name)} already has the scope "
                    f"{validation.quoted(row.scope)}, so nothing was changed. To move it, use "
                    "--replace."
                )
        storage.conversations.set_scope([row.name for row in moved], scope)
        turns = {row.name: storage.conversations.turn_keys(row.name) for row in rows}
        _require_distinct_names(storage, [key for row in moved for key in turns[row.name]], scope)
        return storage.conversations.describe(sorted(map(max, turns.values()), reverse=True))


def _tree_of(storage: Storage, name: str) -> int:
    if row := storage.conversations.get(validation.label(name, "A conversation")):
        return row.tree
    if (first := storage.turns.at(name, 0)) is None:
        raise browse.conversation_not_found(name)
    storage.conversations.add(name, first.key, None)  # A repair has given its row up.
    return first.key


def _require_distinct_names(storage: Storage, turns: list[int], scope: str) -> None:
    for state in storage.states.by_ids(storage.turns.bound_states(turns)):
        if state.name and len(holders := scopes.name_holders(storage, state.name, scope)) > 1:
            raise Conflict(
                f"The scope {validation.quoted(scope)} would have two States of one name, "
                f"{' and '.join(map(str, holders))}, so nothing was changed. Rename one first.",
                [holder.id for holder in holders],
            )
