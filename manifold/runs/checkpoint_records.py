"""The store's side of checkpoints: find the one to start from, store a new one, list and remove."""

import uuid
from datetime import UTC, datetime

from manifold import validation
from manifold.codecs import segments
from manifold.errors import Conflict, InvalidInput, NotFound
from manifold.runs import history, history_matching, prompts
from manifold.schemas import hashing
from manifold.schemas.checkpoints import (
    Chain,
    Checkpoint,
    CheckpointDraft,
    ResumeReceipt,
    StoredFile,
    variant_of,
)
from manifold.schemas.exchanges import CheckpointQuery
from manifold.schemas.scopes import Viewer
from manifold.storage import Storage, checkpoints, refs, scopes
from manifold.storage.catalog.checkpoints import CheckpointRow


def find(storage: Storage, query: CheckpointQuery) -> Chain:
    """Return the checkpoint that a query asks for, with the files that it needs."""
    with storage.read():
        row = (
            _nearest_compact(storage, _live(storage, query.compact), query)
            if query.compact
            else _nearest_exact(storage, query)
        )
        if row is None:
            return Chain()
        chain = storage.checkpoints.with_parents([row.key])
        return Chain(
            checkpoint=checkpoints.describe(storage, [row])[0],
            segments={each.id: StoredFile(hash=each.hash, size=each.size) for each in chain},
            variant=row.details["variant"],
        )


def store(storage: Storage, draft: CheckpointDraft) -> Checkpoint:
    """Store a checkpoint whose parts are uploaded. One that is refused leaves none of them."""
    hashes = {part.hash for part in draft.parts}
    try:
        with storage.write():
            return _store(storage, draft, hashes)
    finally:
        with storage.write():
            for unused in hashes - storage.checkpoints.files().keys():
                storage.checkpoint_files.delete(unused)


def select(
    storage: Storage, ref: str | None, name: str | None, viewer: Viewer | None
) -> list[Checkpoint]:
    """List checkpoints. `Store.checkpoints` documents the arguments."""
    with storage.read():
        rows = storage.checkpoints.all() if name is None else storage.checkpoints.by_name(name)
        if ref is not None:
            keys = {row.key for row in _matching(storage, ref, viewer)}
            rows = [row for row in rows if row.key in keys]
        return checkpoints.describe(storage, checkpoints.visible(storage, rows, viewer))


def remove(storage: Storage, ref: str, viewer: Viewer | None) -> Checkpoint:
    """Remove the one checkpoint that a ref means, and return it as it was."""
    with storage.write():
        if not (rows := _matching(storage, ref, viewer)):
            raise NotFound(
                f"{validation.quoted(ref)} has no checkpoint. `manifold checkpoints` lists them."
            )
        row = checkpoints.require_one(rows, ref)
        (removed,) = checkpoints.describe(storage, [row])
        checkpoints.remove(storage, row)
    return removed


def receipt(storage: Storage, ref: str, viewer: Viewer | None) -> ResumeReceipt:
    """Return how the reply that a ref means was given its history."""
    with storage.read():
        reply = history.turn_of(storage, ref, viewer)
        if found := reply and storage.checkpoints.receipt(reply.key):
            return found
    raise NotFound(f"{validation.quoted(ref)} was not resumed, so it has no receipt of that.")


def _matching(storage: Storage, ref: str, viewer: Viewer | None) -> list[CheckpointRow]:
    if row := checkpoints.lookup(storage, ref, viewer):
        return [row]
    turn = history.turn_of(storage, ref, viewer)
    return storage.checkpoints.of_turns([turn.key] if turn else [])


def _live(storage: Storage, checkpoint_id: str) -> CheckpointRow:
    """Return a checkpoint that has not been removed."""
    if (row := storage.checkpoints.by_id(checkpoint_id)) and not row.is_removed:
        return row
    raise NotFound(f"The checkpoint {checkpoint_id[:8]} has been removed. Go on from its turn.")


def _nearest_exact(storage: Storage, query: CheckpointQuery) -> CheckpointRow | None:
    if not storage.checkpoints.exist() or (model := storage.models.find(query.model)) is None:
        return None
    fitting = (
        row
        for row in _nearest_first(storage, query)
        if row.is_exact and row.model == model.key
        if query.variant in (None, row.details["variant"])
    )
    return next(fitting, None)


def _nearest_compact(
    storage: Storage, named: CheckpointRow, query: CheckpointQuery
) -> CheckpointRow:
    """Return the named checkpoint, or its extension that is nearest to the request's end."""
    line = {row.key for row in storage.checkpoints.with_descendants([named.key])}
    rows = _nearest_first(storage, query) if len(line) > 1 else []
    return next((row for row in rows if row.key in line), named)


def _nearest_first(storage: Storage, query: CheckpointQuery) -> list[CheckpointRow]:
    """Return the checkpoints of the turns in a query's history, from its end backwards."""
    last = query.turn
    if query.request:
        last = history_matching.position(storage, query.request.as_exchange())
    order = {key: index for index, key in enumerate(_turns_read(storage, last))}
    rows = storage.checkpoints.of_turns(order)
    return sorted(rows, key=lambda row: (order[row.turn], row.key), reverse=True)


def _turns_read(storage: Storage, last: int | None) -> list[int]:
    """Return the keys of the turns in the history that ends with this one, in order."""
    return [
        key
        for turn in storage.turns.by_keys([last or 0])
        for key in (*(each.piece.turn for each in prompts.up_to(storage, turn).messages), turn.key)
    ]


def _store(storage: Storage, draft: CheckpointDraft, hashes: set[str]) -> Checkpoint:
    # The history may have been erased or forgotten while the model read it.
    scope = history.of_key(storage, draft.turn).scope
    if storage.erasures.erased_states(draft.mounted):
        raise Conflict("A mounted State has been erased since. Make the checkpoint without it.")
    if draft.name:
        _require_free_name(storage, draft.name, scope)
    parent = draft.parent and storage.checkpoints.by_id(draft.parent)
    if draft.parent and not parent:
        raise Conflict("The checkpoint that it extends was removed meanwhile. Make it again.")
    above = storage.checkpoints.with_parents([parent.key] if parent else [])
    source = storage.checkpoints.with_parents(
        [_live(storage, draft.source).key] if draft.source else []
    )
    turns = {*_turns_read(storage, draft.turn), *(key for each in source for key in each.turns)}

    parts = [storage.checkpoint_files.view(part.hash) for part in draft.parts]
    if not (present := [part for part in parts if part is not None]) or None in parts:
        raise Conflict("A part of the checkpoint is not in the store. Make it again.")
    digest = hashing.stream_hash(present) if len(parts) > 1 else draft.parts[0].hash
    if len(parts) > 1:
        hashes.add(digest)
        storage.checkpoint_files.write_parts(digest, present)
    header, tensors = segments.decode(
        checkpoints.read(storage, digest) if len(parts) > 1 else present[0]
    )
    identity, compaction = header.identity, header.compaction
    if (header.start > 0) != bool(parent) or (parent and bool(compaction) == parent.is_exact):
        raise InvalidInput("The segment does not go on from that `parent`. Give its own.")
    origin = draft.source or storage.turns.label(draft.turn)
    details = {
        "tokens": header.end,
        "created_at": datetime.now(UTC).isoformat(),
        "source": compaction and (parent.details["source"] if parent else origin),
        "method": compaction and compaction.method,
        "ratio": compaction and compaction.ratio,
        "identity": identity.model_dump(),
        "variant": variant_of(identity.weights, identity.dtype, draft.mounted),
        "mounted": draft.mounted,
        "passing_size": sum(
            tensor.nbytes
            for name, tensor in tensors.items()
            if name.startswith("state.") or name in header.kept_rows
        ),
    }
    row = CheckpointRow(
        key=0,
        id=uuid.uuid4().hex,
        turn=draft.turn,
        model=storage.models.get(draft.model).key,
        parent=parent.key if parent else None,
        is_exact=compaction is None,
        name=draft.name,
        is_removed=False,
        hash=digest,
        size=sum(map(len, present)),
        turns=sorted(turns.difference(*(each.turns for each in above))),
        details=details,
    )
    # Another exact one of the same turn and identity is damaged, or this would not have been made.
    twins = [
        each.key
        for each in storage.checkpoints.of_turns([row.turn] if row.is_exact else [])
        if each.is_exact
        and (each.model, each.details["identity"]) == (row.model, details["identity"])
    ]
    row = row._replace(key=storage.checkpoints.put(row))
    if twins:
        storage.remove_checkpoints(twins)
    return checkpoints.describe(storage, [row])[0]


def _require_free_name(storage: Storage, name: str, scope: str | None) -> None:
    """Refuse a name that is, or may become, the ref of anything else that can be resumed."""
    if history.TURN_LABEL.fullmatch(name):
        raise InvalidInput(f"{name!r} cannot be a name: it looks like a turn. Choose another.")
    checkpoints.require_unused_name(storage, name, scope)
    for holder in scopes.name_holders(storage, name, scope):
        raise refs.name_taken(name, holder)
