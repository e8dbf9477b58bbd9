"""Step 4 of an ingest: store what was checked, and report it. Everything here runs in a write.

`insert_states` is the one way that a State enters the store, also when it is added or derived.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from manifold import validation
from manifold.errors import Conflict, InvalidInput
from manifold.ingest import aliases, exported_lineage, transcripts
from manifold.ingest.array_drafts import SINKS_IN_MEAN
from manifold.ingest.check import CheckedBatch, NewDrafts
from manifold.ingest.decode import READING_HASH_DIGITS, ArrayReading
from manifold.ingest.sources import Skip, SourceFile, add_notice, printable_path
from manifold.lineage import edge_sync
from manifold.schemas.ingest import IngestOptions, IngestReport, Notice, Placement
from manifold.schemas.states import StateDraft
from manifold.storage import Storage, scopes
from manifold.storage.catalog.models import ModelRow


def write_batch(
    storage: Storage, checked: CheckedBatch, options: IngestOptions, report: IngestReport
) -> None:
    """Store a batch's new States, with the names and lineage that exported files carry."""
    insert_states(storage, ((new.model, draft) for new in checked.new for draft in new.drafts))
    _report_readings(storage, checked.new, report)
    for new in checked.new:
        if new.file.reading:
            exported_lineage.restore_table_scopes(storage, new.drafts)
    exported_lineage.restore(storage, checked.accepted, report, undo_edits=options.restore)
    report.added += [draft.id for new in checked.new for draft in new.drafts]


def write_text_file(
    storage: Storage, source: SourceFile, options: IngestOptions, report: IngestReport
) -> None:
    """Store an alias file's names or a transcript's turns. A bad file goes into the report."""
    try:
        if source.kind == "aliases":
            aliases.store(storage, source, report, restore=options.restore)
        else:
            transcripts.store(storage, source, options, report)
    except (Skip, Conflict, InvalidInput) as problem:
        add_notice(report, source.path, problem)


def insert_states(storage: Storage, drafts: Iterable[tuple[ModelRow, StateDraft]]) -> None:
    """Store drafts that are not yet in the store, each under its model.

    A State that was removed comes back, with its old name if that is still free.
    """
    by_model: defaultdict[int, list[StateDraft]] = defaultdict(list)
    for model, draft in drafts:
        by_model[model.key].append(draft)
    for key, group in by_model.items():
        _insert_for_model(storage, storage.models.by_key(key), group)


def _insert_for_model(storage: Storage, model: ModelRow, drafts: Sequence[StateDraft]) -> None:
    revived = storage.states.tombstones(draft.id for draft in drafts)
    storage.states.drop_tombstones(tombstone.id for tombstone in revived)
    storage.append(model, drafts)
    for tombstone in revived:
        scope = tombstone.name and scopes.name_scope(storage, tombstone)
        if tombstone.name and not scopes.name_holders(storage, tombstone.name, scope):
            storage.states.set_name(tombstone.id, tombstone.name)
    edge_sync.on_states_added(storage, drafts, [tombstone.id for tombstone in revived])


def _report_readings(storage: Storage, batch: list[NewDrafts], report: IngestReport) -> None:
    """Say where each file of arrays went, since other options would have put it elsewhere.

    This runs once the States are stored, so that the files of one commit see each other.
    """
    files = [(new, new.file.reading) for new in batch if new.file.reading]
    if not files:
        return
    # A large file comes in several parts, and only its first is warned of.
    known = {placement.path for placement in report.placed}
    if first := [each for each in files if printable_path(each[0].file.path) not in known]:
        _warn_of_readings(storage, first, report)
    for new, _ in files:
        _warn_of_sinks(new, report)
        _add_placements(new, report.placed, is_known=printable_path(new.file.path) in known)


def _warn_of_readings(
    storage: Storage, files: list[tuple[NewDrafts, ArrayReading]], report: IngestReport
) -> None:
    names = [new.drafts[0].source or "" for new, _ in files]
    hashes = [reading.content_hash for _, reading in files]
    by_name: defaultdict[str, set[str]] = defaultdict(set)
    by_content: defaultdict[str, list[tuple[str, str, int]]] = defaultdict(list)
    for name, reading_id, key, states in storage.states.array_readings(names, hashes):
        by_name[name].add(reading_id[:READING_HASH_DIGITS])
        by_content[reading_id[:READING_HASH_DIGITS]].append((reading_id, key, states))
    for (new, reading), name in zip(files, names, strict=True):
        earlier = by_content[reading.content_hash[:READING_HASH_DIGITS]]
        warnings = _reading_warnings(reading, new.drafts[0], earlier, len(by_name[name]) > 1)
        path = printable_path(new.file.path)
        report.warnings += [Notice(path=path, code=code, reason=why) for code, why in warnings]


def _reading_warnings(
    reading: ArrayReading,
    first: StateDraft,
    earlier: list[tuple[str, str, int]],
    shares_its_name: bool,
) -> Iterator[tuple[str, str]]:
    """Yield each warning's code and reason.

    `earlier` has the reading id, key and State count of everything stored from the same content.
    """
    if others := {other for other, key, _ in earlier if key in reading.keys} - {reading.id}:
        states = sum(count for other, _, count in earlier if other in others)
        patterns = " ".join(f"metadata/reading={other}" for other in sorted(others))
        reason = (
            f"It was ingested before under other options, and the store keeps those "
            f"{validation.counted(states, 'State')} too. If they are wrong, run `manifold rm "
            f"{patterns}`, and then this ingest with --restore."
        )
        yield "another_reading", reason
    if shares_its_name:
        folder = str(first.payload.metadata.get("folder", "")).rpartition("/")[2]
        in_folder = f"source/{folder}/{first.source} those in such a folder, " if folder else ""
        reason = (
            f"Another file has the same name, so source/{first.source} selects the States of both, "
            f"{in_folder}and metadata/reading={reading.id} only these."
        )
        yield "same_name", reason
    if reading.left_out:
        more = f"; {len(reading.left_out) - 12:,} more" if len(reading.left_out) > 12 else ""
        yield "left_out", f"These are not kept: {'; '.join(reading.left_out[:12])}{more}."


def _warn_of_sinks(new: NewDrafts, report: IngestReport) -> None:
    if any(SINKS_IN_MEAN in draft.payload.metadata for draft in new.drafts):
        reason = (
            "Its means include an attention sink, which makes all such means look alike. Ingest "
            "with --policy all: search and `derive reduce` average a trace without its sinks."
        )
        notice = Notice(path=printable_path(new.file.path), code="sinks", reason=reason)
        if notice not in report.warnings:  # A large file comes in several parts.
            report.warnings.append(notice)


def _add_placements(new: NewDrafts, placed: list[Placement], *, is_known: bool) -> None:
    """Add a placement for each site and policy, merged with those of the file's earlier parts."""
    path = printable_path(new.file.path)
    for site, policy in dict.fromkeys((draft.site, draft.policy) for draft in new.drafts):
        layers = [d.layer for d in new.drafts if (d.site, d.policy) == (site, policy)]
        states = len(layers)
        for part in [each for each in placed if each.path == path] if is_known else ():
            if (part.model, part.site, part.policy) == (new.model.name, site, policy):
                placed.remove(part)
                layers, states = layers + part.layers, states + part.states
        where = {"path": path, "model": new.model.name, "site": site, "policy": policy}
        placed.append(
            Placement.model_validate(where | {"layers": sorted({*layers}), "states": states})
        )
