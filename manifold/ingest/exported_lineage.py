"""Restoring the name, scope, root status and parents that an exported State brings along.

A file only adds to what the store records, and what the user did here outlives it. Everything
here runs inside a write, and needs only the catalog.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from manifold import validation
from manifold.errors import Conflict, InvalidInput
from manifold.ingest.decode import DecodedFile
from manifold.ingest.sources import Skip, add_notice
from manifold.lineage import ancestry, edge_sync, links
from manifold.schemas import names
from manifold.schemas.exports import SCOPES_KEY, ExportedLineage, parse_scopes
from manifold.schemas.ingest import IngestReport
from manifold.schemas.states import State, StateDraft
from manifold.storage import Storage, refs, scopes
from manifold.storage.catalog.edges import EdgeRow


def restore(
    storage: Storage, files: Sequence[DecodedFile], report: IngestReport, *, undo_edits: bool
) -> None:
    """Restore the lineage and name of each exported file's State, unless it was removed.

    With `undo_edits`, edges that the user cut and names that the user changed come back too.
    """
    exports = [(file.path, file.drafts[0].id, file.lineage) for file in files if file.lineage]
    for path, state_id, lineage in exports:
        if (state := storage.states.by_id(state_id)) is None:
            continue
        if lineage.scopes and not scopes.owners(storage, state):
            storage.conversations.mark([state_id], lineage.scopes)
        if state_id != lineage.id:
            reason = (
                f"It was changed after its export, and holds {state} instead of {lineage.id[:8]}, "
                "whose name and lineage are left out."
            )
            add_notice(report, path, Skip("altered", reason))
            continue
        for notice in _restore_edges(storage, state, lineage, report, undo_edits):
            add_notice(report, path, notice)
        try:
            if lineage.name is not None and _restore_name(storage, state, lineage.name, undo_edits):
                report.named.append(lineage.name)
        except Skip as problem:
            add_notice(report, path, problem)
        except (Conflict, InvalidInput) as problem:
            add_notice(
                report, path, type(problem)(f"{state} is stored without its name. {problem}")
            )
    if exports:
        edge_sync.resolve_branches(storage)


def restore_table_scopes(storage: Storage, drafts: Iterable[StateDraft]) -> None:
    """Keep the new States of an exported table in the scopes that its rows name."""
    for draft in drafts:
        if whose := draft.payload.metadata.get(SCOPES_KEY):
            with suppress(InvalidInput):  # It is no table, as a table's cells are checked.
                storage.conversations.mark([draft.id], parse_scopes(whose))


def _restore_name(storage: Storage, state: State, name: str, undo_edits: bool) -> bool:
    """Give a State its exported name, and return whether that changed anything."""
    if state.name and names.name_key(state.name) == names.name_key(names.valid_name(name)):
        return False
    if storage.aliases.was_renamed(state.id):
        if not undo_edits:
            raise Skip(
                "changed", f"The name {name!r} was changed or removed. --restore brings it back."
            )
    elif state.name:
        raise Skip("changed", f"The name {name!r} is not given to {state}, which has one.")
    refs.set_name(storage, state, name)
    return True


def _restore_edges(
    storage: Storage, state: State, lineage: ExportedLineage, report: IngestReport, undo_edits: bool
) -> Iterator[Skip]:
    """Record a State's exported parents and root status. Yields what the report should say."""
    edges = storage.edges
    request_ids = names.request_id_forms(state.request_id) if state.request_id else set()
    # Turn edges are worked out afresh from a transcript, so one that names the request decides.
    has_transcript = bool(storage.turns.replies_for_requests(request_ids))
    mounts = storage.receipts.mounted_requests(request_ids)

    claimed = [EdgeRow(state.id, p, kind) for kind, each in lineage.parents.items() for p in each]
    if has_transcript:
        claimed = [edge for edge in claimed if edge.kind != "turn"]
    else:
        claimed += _gaps(storage, lineage)
    known = {edge[:3] for edge in edges.into(state.id)}
    cuts = {parent for _, parent in edges.cuts([state.id])}
    fresh = [edge for edge in dict.fromkeys(claimed) if edge[:3] not in known]
    cut = [edge for edge in fresh if edge.parent in cuts]
    if undo_edits:
        for edge in cut:
            edges.forget_cut(edge)
        report.restored_edges += len(cut)
    elif cut:
        fresh = [edge for edge in fresh if edge.parent not in cuts]
        count = validation.counted(len(cut), "edge")
        yield Skip("cut", f"{count} that it records had been cut. --restore brings them back.")

    for edge in fresh:
        if edge.gap:
            edges.put(edge)
        elif gap := links.record_edge(storage, edge):
            why = "would close a cycle" if gap == "cycle" else "is of another model here"
            yield Skip("gap", f"Its parent {edge.parent[:8]} {why}, so {state} is `broken`.")
        elif edge.kind == "mount" and all(mount.source != edge.parent for mount in mounts):
            yield Skip(
                "no_receipt",
                f"Its mount edge from {edge.parent[:8]} is taken on the word of the store that "
                "exported it. This store has no receipt for it.",
            )
    if lineage.root == "declared" or (lineage.root and not (has_transcript or mounts)):
        edges.mark_root(state.id, lineage.root)
    ancestry.refresh(storage, [state.id])


def _gaps(storage: Storage, lineage: ExportedLineage) -> list[EdgeRow]:
    """Return the gaps to record among a State's turn parents, and drop those that are filled.

    Of two exports of a State, the one that knows more of its turn parents decides.
    """
    here = [edge for edge in storage.edges.into(lineage.id) if edge.kind == "turn"]
    known = {edge.parent for edge in here if edge.gap != "exported"}
    claimed = set(lineage.parents.get("turn", ()))
    if claimed > known:
        for edge in here:
            if edge.gap == "exported":
                storage.edges.delete(edge)
    gaps = lineage.gaps if claimed >= known else []
    return [EdgeRow(lineage.id, missing, "turn", "exported") for missing in gaps]
