"""A file of arrays can be read in many ways, so the report says what came of this one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from manifold import validation
from manifold.ingest.sources import printable_path
from manifold.schemas.ingest import IngestReport, Notice, Placement
from manifold.schemas.states import StateDraft
from manifold.storage import Storage

CONTENT_DIGITS = 8


class Reading(NamedTuple):
    id: str
    """The start of the file's hash, a dash, and a hash of the options."""
    content: str
    keys: frozenset[str]
    left_out: tuple[str, ...]


class Taken(NamedTuple):
    """The new States of a file, or of a part of one."""

    path: str
    reading: Reading
    model: str
    drafts: list[StateDraft]


def report(storage: Storage, files: Sequence[Taken], report: IngestReport) -> None:
    """Once the drafts are stored, so that the files of one commit see each other."""
    known = {placement.path for placement in report.placed} if files else set()
    if first := [file for file in files if printable_path(file.path) not in known]:
        by_name: defaultdict[str, set[str]] = defaultdict(set)
        by_content: defaultdict[str, list[tuple[str, str, int]]] = defaultdict(list)
        names, hashes = (
            [f.drafts[0].source or "" for f in first],
            [f.reading.content for f in first],
        )
        for name, reading, key, states in storage.states.array_readings(names, hashes):
            by_name[name].add(reading[:CONTENT_DIGITS])
            by_content[reading[:CONTENT_DIGITS]].append((reading, key, states))
        for file, name in zip(first, names, strict=True):
            earlier = by_content[file.reading.content[:CONTENT_DIGITS]]
            report.warnings += [
                Notice(path=printable_path(file.path), code=code, reason=reason)
                for code, reason in _warnings(file, earlier, len(by_name[name]) > 1)
            ]
    for file in files:
        _place(file, report.placed, is_known=printable_path(file.path) in known)


def _warnings(
    file: Taken, earlier: list[tuple[str, str, int]], shares_its_name: bool
) -> Iterator[tuple[str, str]]:
    reading, first = file.reading, file.drafts[0]
    if others := {other for other, key, _ in earlier if key in reading.keys} - {reading.id}:
        states = sum(count for other, _, count in earlier if other in others)
        patterns = " ".join(f"metadata/reading={other}" for other in sorted(others))
        told = (
            f"It was ingested before under other options, and the store keeps those "
            f"{validation.counted(states, 'State')} too. If they are wrong, run `manifold rm "
            f"{patterns}`, and then this ingest with --restore."
        )
        yield "another_reading", told
    if shares_its_name:
        folder = first.payload.metadata.get("folder", "").rpartition("/")[2]
        in_folder = f"source/{folder}/{first.source} those in such a folder, " if folder else ""
        told = (
            f"Another file has the same name, so source/{first.source} selects the States of both, "
            f"{in_folder}and metadata/reading={reading.id} only these."
        )
        yield "same_name", told
    if reading.left_out:
        more = f"; {len(reading.left_out) - 12:,} more" if len(reading.left_out) > 12 else ""
        yield "left_out", f"These are not kept: {'; '.join(reading.left_out[:12])}{more}."


def _place(file: Taken, placed: list[Placement], *, is_known: bool) -> None:
    path = printable_path(file.path)
    for site, policy in dict.fromkeys((draft.site, draft.policy) for draft in file.drafts):
        layers = [d.layer for d in file.drafts if (d.site, d.policy) == (site, policy)]
        states = len(layers)
        for part in [each for each in placed if each.path == path] if is_known else ():
            if (part.model, part.site, part.policy) == (file.model, site, policy):
                placed.remove(part)
                layers, states = layers + part.layers, states + part.states
        where = {"path": path, "model": file.model, "site": site, "policy": policy}
        placed.append(
            Placement.model_validate(where | {"layers": sorted({*layers}), "states": states})
        )
