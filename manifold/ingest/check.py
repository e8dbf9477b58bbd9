"""Step 3 of an ingest: decide which drafts are new, and which model each belongs to.

It runs inside the write that stores them, so that its answers still hold then.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from manifold.errors import Conflict, Incompatible, InvalidInput
from manifold.ingest import erased
from manifold.ingest.decode import DecodedFile
from manifold.ingest.sources import Skip, add_notice
from manifold.schemas import names
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.schemas.states import StateDraft
from manifold.storage import Storage
from manifold.storage.catalog.models import ModelRow


class NewDrafts(NamedTuple):
    """The drafts of one file that the store lacks."""

    file: DecodedFile
    model: ModelRow
    drafts: list[StateDraft]


@dataclass(frozen=True, slots=True)
class CheckedBatch:
    """What is to be written of a batch of files."""

    new: list[NewDrafts] = field(default_factory=list)
    accepted: list[DecodedFile] = field(default_factory=list)
    """Every file that was not refused. One with no new State may still bring a name or a parent."""


def check_batch(
    storage: Storage, batch: list[DecodedFile], options: IngestOptions, report: IngestReport
) -> CheckedBatch:
    """Pick the drafts that are neither stored nor removed, and create any model that they need.

    A file is accepted whole or not at all. One that is refused or adds nothing is reported.
    """
    batch = [f if f.names_its_model else _under_known_model_name(storage, f) for f in batch]
    known_models = {model.key for model in storage.models.all()}
    drafts = [draft for file in batch for draft in file.drafts]
    ids = [draft.id for draft in drafts]
    present = storage.states.present(ids)
    removed = set() if options.restore else {t.id for t in storage.states.tombstones(ids)}
    removed |= erased.refused_drafts(storage, drafts, restore=options.restore) - present
    models = _ModelResolver(storage, options)
    checked = CheckedBatch()
    for file in batch:
        fresh = [d for d in file.drafts if d.id not in present and d.id not in removed]
        try:
            models.require_agreement(file.drafts[0])
            if fresh:
                checked.new.append(NewDrafts(file, models.resolve(fresh), fresh))
                present.update(draft.id for draft in fresh)
            checked.accepted.append(file)
            if removed and any(draft.id in removed for draft in file.drafts):
                raise Skip(
                    "removed", "A State from it was removed or erased. --restore brings it back."
                )
            if not fresh:
                raise _already_stored(storage, file, options)
        except (Skip, Conflict, Incompatible, InvalidInput) as problem:
            add_notice(report, file.path, problem)
    report.new_models += [m.name for m in storage.models.all() if m.key not in known_models]
    return checked


def _under_known_model_name(storage: Storage, file: DecodedFile) -> DecodedFile:
    """Give a file that names no model the model name that it was ingested under before, if any.

    That name is part of each id, so another spelling of it would store the States twice.
    """
    first = file.drafts[0]
    for model in storage.models.all_names(first.payload.source_model):
        drafts = file.drafts_for_model(model)
        if storage.states.present([drafts[0].id]) or storage.states.tombstones([drafts[0].id]):
            return replace(file, drafts=drafts)
    return file


def _already_stored(storage: Storage, file: DecodedFile, options: IngestOptions) -> Skip | Conflict:
    state = storage.states.by_id(file.drafts[0].id) if options.as_model else None
    if state and state.model != storage.models.canonical_name(options.as_model or ""):
        return Conflict(
            f"It is already in the store, under {state.model}. To move it, remove its States and "
            "ingest it with --restore and --as-model."
        )
    return Skip("present", "It is already in the store.")


class _ModelResolver:
    """Finds each file's model. The files of a folder mostly agree, so its answers are cached."""

    def __init__(self, storage: Storage, options: IngestOptions) -> None:
        self._storage = storage
        self._options = options
        self._resolved: dict[tuple[str, int, int], ModelRow] = {}

    def require_agreement(self, draft: StateDraft) -> None:
        """Refuse a file whose own model is not the one that `--model` names."""
        given, stated = self._options.model, draft.payload.source_model
        if given is None or given == stated or self._options.as_model:
            return
        models, stated = self._storage.models, names.model_string(stated)
        if names.is_host_path(given) and names.is_host_path(stated) and given != stated:
            agree = (known := models.find(given)) is not None and known == models.find(stated)
        else:
            agree = models.canonical_name(given) == models.canonical_name(stated)
        if not agree:
            raise Incompatible(
                f"It is from {stated!r}, but --model says {given!r}. --model only fills in a "
                "missing model; leave it out, or override the file with --as-model."
            )

    def resolve(self, drafts: list[StateDraft]) -> ModelRow:
        """Return the model for one file's drafts, creating it if it is new."""
        payload = drafts[0].payload
        model = self._options.as_model or payload.source_model
        key = (model, payload.tensor.shape[1], max(draft.layer for draft in drafts))
        if key not in self._resolved:
            self._resolved[key] = self._storage.models.get_or_create(
                names.model_string(model), *key[1:]
            )
        return self._resolved[key]
