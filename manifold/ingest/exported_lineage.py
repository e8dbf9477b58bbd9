"""Restoring the name, root status and parents that an exported State brings along.

A file only adds to what the store records, and what the user did here outlives it. Everything
here runs inside a write, and needs only the catalog.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from manifold import validation
from manifold.errors import Conflict, InvalidInput
from manifold.ingest.sources import Skip, add_notice
from manifold.lineage import ancestry, edge_sync, links
from manifold.schemas import names
from manifold.schemas.exports import ExportedLineage
from manifold.schemas.ingest import IngestReport
from manifold.schemas.states import State
from manifold.storage import Storage, refs
from manifold.storage.catalog.edges import EdgeRow


class Heir(NamedTuple):
    """A file, the State that it really holds, and what it claims for that."""

    path: str
    id: str
    heritage: ExportedLineage


def store(storage: Storage, heirs: Sequence[Heir], report: IngestReport, *, restore: bool) -> None:
    """Their States are in the store by now, unless the user has removed them."""
    for path, state_id, heritage in heirs:
        if (state := storage.states.by_id(state_id)) is None:
            continue
        if state_id != heritage.id:
            reason = (
                f"It was changed after its export, and holds {state} instead of {heritage.id[:8]}, "
                "whose name and lineage are left out."
            )
            add_notice(report, path, Skip("altered", reason))
            continue
        for remark in _link(storage, state, heritage, report, restore):
            add_notice(report, path, remark)
        try:
            if heritage.name is not None and _name(storage, state, heritage.name, restore):
                report.named.append(heritage.name)
        except Skip as problem:
            add_notice(report, path, problem)
        except (Conflict, InvalidInput) as problem:
            add_notice(
                report, path, type(problem)(f"{state} is stored without its name. {problem}")
            )
    if heirs:
        edge_sync.resolve_branches(storage)


def _name(storage: Storage, state: State, name: str, restore: bool) -> bool:
    if storage.states.by_name(names.valid_name(name)) == state:
        return False
    if storage.aliases.was_renamed(state.id):
        if not restore:
            raise Skip(
                "changed", f"The name {name!r} was changed or removed. --restore brings it back."
            )
    elif state.name:
        raise Skip("changed", f"The name {name!r} is not given to {state}, which has one.")
    refs.set_name(storage, state, name)
    return True


def _link(
    storage: Storage, state: State, heritage: ExportedLineage, report: IngestReport, restore: bool
) -> Iterator[Skip]:
    edges = storage.edges
    spellings = names.request_id_forms(state.request_id) if state.request_id else set()
    # Turn edges are worked out afresh from a transcript, so one that names the request decides.
    has_transcript = bool(storage.turns.replies_for_requests(spellings))
    mounts = storage.receipts.mounted_requests(spellings)

    told = [EdgeRow(state.id, p, kind) for kind, each in heritage.parents.items() for p in each]
    if has_transcript:
        told = [edge for edge in told if edge.kind != "turn"]
    else:
        told += _gaps(storage, heritage)
    known = {edge[:3] for edge in edges.into(state.id)}
    cuts = {parent for _, parent in edges.cuts([state.id])}
    fresh = [edge for edge in dict.fromkeys(told) if edge[:3] not in known]
    cut = [edge for edge in fresh if edge.parent in cuts]
    if restore:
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
    if heritage.root == "declared" or (heritage.root and not (has_transcript or mounts)):
        edges.mark_root(state.id, heritage.root)
    ancestry.refresh(storage, [state.id])


def _gaps(storage: Storage, heritage: ExportedLineage) -> list[EdgeRow]:
    """Of two exports of a State, the one that knows more of its turn parents says what is left."""
    here = [edge for edge in storage.edges.into(heritage.id) if edge.kind == "turn"]
    known = {edge.parent for edge in here if edge.gap != "exported"}
    told = set(heritage.parents.get("turn", ()))
    if told > known:
        for edge in here:
            if edge.gap == "exported":
                storage.edges.delete(edge)
    gaps = heritage.gaps if told >= known else []
    return [EdgeRow(heritage.id, missing, "turn", "exported") for missing in gaps]
