"""List and find conversations, name new ones, and assign them to scopes."""

from collections.abc import Sequence
from typing import NamedTuple

from manifold import limits, validation
from manifold.errors import Conflict, InvalidInput, NotFound
from manifold.schemas.responses import ScopeCount, ScopeList
from manifold.schemas.scopes import Viewer
from manifold.schemas.states import State
from manifold.schemas.turns import Conversation, ConversationPage
from manifold.schemas.where import Where
from manifold.storage import browse, checkpoints, refs, scopes
from manifold.storage.storage import Storage

_SUFFIX_LENGTH = 16
_SCOPES_SHOWN = 8


class NewName(NamedTuple):
    name: str
    label: str | None
    """The name that was asked for, if its scope is to know the conversation by that."""


class Owned(NamedTuple):
    """A conversation's name in the store, and whose it is."""

    name: str
    scope: str | None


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


def largest_scopes(storage: Storage, limit: int) -> ScopeList:
    """Return the scopes that have the most conversations."""
    limit = validation.whole_number(limit, "The limit", 1, limits.PAGE)
    counts = storage.conversations.counts_by_scope()
    named = [(scope, count) for scope, count in counts.items() if scope is not None]
    return ScopeList(
        scopes=[ScopeCount(scope=scope, conversations=count) for scope, count in named[:limit]],
        total=len(named),
        unscoped=counts.get(None, 0),
        conversations=sum(counts.values()),
    )


def stored_name(storage: Storage, label: str, viewer: Viewer | None) -> str:
    """Return the name of the conversation that a scope calls `label`. An operator gives that."""
    validation.label(label, "A conversation")
    if name := storage.conversations.known_as(label, viewer) if viewer else label:
        return name
    raise browse.conversation_not_found(label)


def find_to_remove(storage: Storage, label: str, viewer: Viewer | None) -> Owned:
    """Find the one conversation, even a forgotten one, that the store or its client calls `label`.

    Raises:
        NotFound: There is none, or none in the viewer's scope.
        Conflict: There is no viewer, and the name fits several scopes.
    """
    validation.label(label, "A conversation")
    by_scope = {
        scope: name
        for name, scope in storage.erasures.forgotten_names()
        if name in (label, with_scope(label, scope))
    }
    if storage.turns.at(label, 0):
        by_scope[storage.conversations.scope_of(label)] = label
    by_scope |= {row.scope: row.name for row in storage.conversations.with_label(label)}
    fits = [Owned(n, scope) for scope, n in by_scope.items() if viewer in (None, Viewer(scope))]
    if not fits:
        raise browse.conversation_not_found(label)
    if len(fits) > 1:
        whose = sorted(each.scope or "" for each in fits)
        shown = ", ".join(map(validation.quoted, whose[:_SCOPES_SHOWN]))
        raise Conflict(
            f"{len(fits):,} scopes have a conversation {validation.quoted(label)}, so nothing was "
            f"changed. Choose one with --scope or `scope=`, such as {shown}.",
            whose,
        )
    return fits[0]


def select_to_remove(
    storage: Storage, terms: Sequence[str] | None, where: Where, viewer: Viewer | None
) -> list[State]:
    """Like `refs.select`, but `conversation/NAME` means what it does to `find_to_remove`.

    With a viewer, every term must be such a pattern, and only that scope's States are returned.
    """
    stored_names = {}
    with storage.read():
        for term in terms or ():
            pattern = refs.pattern_of(storage, term)
            if pattern is None or pattern.field != "conversation":
                if viewer:
                    raise InvalidInput("A scope goes only with patterns such as conversation/chat.")
            elif "*" not in pattern.text:
                stored_names[pattern.text] = find_to_remove(storage, pattern.text, viewer).name
        found = refs.select(storage, terms, where=where, stored_names=stored_names, viewer=viewer)
        if (own := scopes.visible(storage, found, viewer)) or not found:
            return own
    raise NotFound("No State of that scope fits. `manifold conversations --scope` lists its own.")


def new_name(storage: Storage, label: str, scope: str | None) -> NewName:
    """Choose an unused name for a conversation that its caller calls `label`.

    A scope's second one of that name is `label~2`. If another scope has it, it is `label@scope`.
    """
    own = storage.conversations.known_as(label, Viewer(scope))
    stem = own or label
    is_taken = storage.turns.at(label, 0) is not None
    if not own and (is_taken or storage.erasures.forgotten_scope(label) not in (None, scope)):
        stem = with_scope(label, scope)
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


def with_scope(label: str, scope: str | None) -> str:
    """Return the name that a scope's conversation gets if another scope has its label."""
    return f"{label}@{scope or 'unscoped'}"[: limits.LABEL_LENGTH - _SUFFIX_LENGTH]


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
    for row in storage.checkpoints.all():
        if row.name and storage.conversations.scopes_of([row.turn]).get(row.turn) == scope:
            namesakes = checkpoints.named(storage, row.name, Viewer(scope))
            if len(namesakes) > 1 or scopes.name_holders(storage, row.name, scope):
                raise Conflict(
                    f"The scope {validation.quoted(scope)} would have two things called "
                    f"{row.name!r}, so nothing was changed. Remove the checkpoint {row.id[:8]}."
                )
