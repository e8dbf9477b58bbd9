"""Look up, describe, read and remove stored checkpoints."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile

from manifold import validation
from manifold.codecs import segments
from manifold.codecs.segments import Content
from manifold.errors import Conflict, Damaged, InvalidInput
from manifold.schemas import hashing, names
from manifold.schemas.checkpoints import Checkpoint, StoredFile
from manifold.schemas.scopes import Viewer
from manifold.storage.catalog.checkpoints import CheckpointRow
from manifold.storage.storage import Storage

_WORTH_FOLDING = 1 / 8
"""The share of their bytes that must be freed for removed parents to be joined to their child."""


def lookup(storage: Storage, text: str, viewer: Viewer | None) -> CheckpointRow | None:
    """Return the checkpoint with this name, id or id prefix. Raises Conflict if several fit."""
    if names.ID_PREFIX.fullmatch(text):
        found = visible(storage, storage.checkpoints.by_prefix(text.lower()), viewer)
    else:
        found = named(storage, text, viewer)
    return require_one(found, text) if found else None


def require_one(rows: Sequence[CheckpointRow], text: str) -> CheckpointRow:
    """Return the only checkpoint that a ref fits. Raises Conflict if there are several."""
    if len(rows) > 1:
        shown = (f"{row.id[:8]} ({'exact' if row.is_exact else 'compact'})" for row in rows[:4])
        raise Conflict(
            f"{validation.quoted(text)} fits {len(rows):,} checkpoints. Give one's id, such as "
            f"{' or '.join(shown)}. `manifold checkpoints` lists them.",
            [row.id for row in rows],
        )
    return rows[0]


def named(storage: Storage, name: str, viewer: Viewer | None) -> list[CheckpointRow]:
    return visible(storage, storage.checkpoints.by_name(name), viewer)


def visible(
    storage: Storage, rows: list[CheckpointRow], viewer: Viewer | None
) -> list[CheckpointRow]:
    """Keep the checkpoints that a caller sees, which are those of its scope's turns."""
    if viewer is None or not rows:
        return rows
    scope_of = storage.conversations.scopes_of(row.turn for row in rows)
    return [row for row in rows if row.turn in scope_of and scope_of[row.turn] == viewer.scope]


def require_unused_name(storage: Storage, name: str, scope: str | None) -> None:
    """Raise Conflict if a checkpoint of this scope has the name."""
    for holder in named(storage, name, Viewer(scope)):
        raise name_taken(name, holder.id)


def name_taken(name: str, holder: str) -> Conflict:
    """Build the error for a name that a checkpoint of the same scope has."""
    return Conflict(
        f"The name {name!r} belongs to the checkpoint {holder[:8]}. Choose another, or remove it.",
        [holder],
    )


def describe(storage: Storage, rows: Sequence[CheckpointRow]) -> list[Checkpoint]:
    """Build the public records. Call it inside a read."""
    ids: dict[int | None, str] = {}
    totals: dict[int | None, int] = {}
    for row in storage.checkpoints.with_parents(row.key for row in rows):
        ids[row.key], totals[row.key] = row.id, row.size + totals.get(row.parent, 0)
    scope_of = storage.conversations.scopes_of(row.turn for row in rows)
    models = {model.key: model.name for model in storage.models.all()}
    return [
        Checkpoint(
            **row.details,
            id=row.id,
            name=row.name,
            kind="exact" if row.is_exact else "compact",
            model=models[row.model],
            turn=storage.turns.label(row.turn),
            scope=scope_of.get(row.turn),
            size=row.size,
            total_size=totals[row.key],
            parent=ids.get(row.parent),
        )
        for row in rows
    ]


def read(storage: Storage, digest: str) -> Content:
    """Return a segment's bytes, checked against their hash."""
    if (content := storage.checkpoint_files.view(digest)) is None:
        raise Damaged(f"The checkpoint file {digest} is missing or no longer matches its hash.")
    return content


def write(storage: Storage, content: Content) -> StoredFile:
    """Write a segment, or a part of one. It is swept away unless a checkpoint comes to have it."""
    file = StoredFile(hash=hashing.content_hash(content), size=len(content))
    with storage.write():
        storage.checkpoint_files.write_parts(file.hash, [content])
    return file


def remove(storage: Storage, row: CheckpointRow) -> None:
    """Remove a checkpoint, and keep of its bytes what its children need. Call it inside a write."""
    line = [each.key for each in storage.checkpoints.with_parents([row.key])]
    storage.remove_checkpoints([row.key])
    for heir in storage.checkpoints.with_parents(line)[-1:]:
        while child := _only_child(storage, heir):
            heir = child
        # A fold only saves room, so neither a full disk nor damage may stop the removal.
        with suppress(OSError, Damaged, InvalidInput):
            _fold(storage, heir)


def readers(
    storage: Storage, turns: Iterable[int], mounted: Collection[str] = ()
) -> list[CheckpointRow]:
    """Return the checkpoints, removed ones too, that hold these turns or had these prefixes."""
    keys = set(turns)
    first = [
        row.key
        for row in storage.checkpoints.all(with_removed=True)
        if not keys.isdisjoint(row.turns) or any(each in mounted for each in row.details["mounted"])
    ]
    return storage.checkpoints.with_descendants(first) if first else []


def remove_readers(
    storage: Storage, turns: Iterable[int] = (), mounted: Collection[str] = ()
) -> None:
    """Remove every checkpoint whose bytes hold these turns, or these States as a prefix.

    Call it inside a write.
    """
    if rows := readers(storage, turns, mounted):
        storage.remove_checkpoints(row.key for row in rows)


def _only_child(storage: Storage, row: CheckpointRow) -> CheckpointRow | None:
    """Return the one child for whose sake a removed checkpoint stays, if there is just one."""
    children = storage.checkpoints.children(row.key) if row.is_removed else []
    return children[0] if len(children) == 1 else None


def _fold(storage: Storage, heir: CheckpointRow) -> None:
    """Join into a checkpoint the removed parents that only it needs, if that frees much.

    What it frees is their recurrent state, and the rows that have left a sliding window.
    """
    *parents, _ = storage.checkpoints.with_parents([heir.key])
    taken, joined, best = [heir], None, None
    for parent in takewhile(partial(_only_child, storage), reversed(parents)):
        taken.append(parent)
        size = sum(each.size for each in taken)
        if sum(each.details["passing_size"] for each in taken[1:]) < _WORTH_FOLDING * size:
            break
        joined = joined or segments.decode(read(storage, heir.hash))
        joined = segments.join(segments.decode(read(storage, parent.hash)), joined)
        if sum(each.nbytes for each in joined.tensors.values()) <= (1 - _WORTH_FOLDING) * size:
            best = [*taken], joined
    if best:
        storage.checkpoints.absorb(best[0], write(storage, best[1].encode()))
        storage.remove_checkpoints([], replaced=[heir.hash])
