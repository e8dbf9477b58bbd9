"""Ingesting sigcap deposits, many to a commit."""

from dataclasses import dataclass, field, replace

from manifold.codecs import sigcap
from manifold.errors import Conflict, Incompatible, InvalidInput
from manifold.ingest import exported_lineage, readings, write
from manifold.ingest.sources import Skip, SourceFile, add_notice
from manifold.schemas import names
from manifold.schemas.exports import ExportedLineage
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.schemas.states import StateDraft
from manifold.storage import Storage
from manifold.storage.catalog.models import ModelRow


@dataclass(frozen=True, slots=True)
class DecodedFile:
    path: str
    size: int
    drafts: list[StateDraft]
    names_its_model: bool
    carried: ExportedLineage | None = field(default=None, kw_only=True)
    reading: readings.Reading | None = field(default=None, kw_only=True)

    def under(self, word: str) -> list[StateDraft]:
        return [under(draft, word) for draft in self.drafts]


def under(draft: StateDraft, word: str) -> StateDraft:
    """The same draft with another word for its model, and so with another id."""
    return replace(draft, payload=replace(draft.payload, source_model=word))


def decode(source: SourceFile, options: IngestOptions) -> DecodedFile:
    """All the work that needs neither the store nor its lock."""
    deposit = sigcap.decode(source.data)
    if not deposit.has_states:
        tier = deposit.metadata.get("tier", "unknown")
        raise Skip("no_residual", f"Its tier, {tier!r}, records no residual, so it holds no State.")
    model = deposit.model or options.model or options.as_model
    if model is None:
        raise InvalidInput("It does not say which model it is from. Give --model.")
    if options.layer is not None and options.numbering not in (None, "block"):
        raise InvalidInput("A deposit's --layer is in Manifold's numbers. Leave out --numbering.")
    name = source.file_name or None  # An engine in this process writes no file.
    drafts = sigcap.drafts(deposit, model=model, layer=options.layer, source=name)
    carried = sigcap.exported_lineage(deposit)
    return DecodedFile(source.path, len(source.data), drafts, bool(deposit.model), carried=carried)


def store(
    storage: Storage, batch: list[DecodedFile], options: IngestOptions, report: IngestReport
) -> None:
    """Inside a write. A file is taken whole or not at all."""
    batch = [file if file.names_its_model else _as_known(storage, file) for file in batch]
    known_models = {model.key for model in storage.models.all()}
    ids = [draft.id for file in batch for draft in file.drafts]
    present = storage.states.present(ids)
    removed = set() if options.restore else {t.id for t in storage.states.tombstones(ids)}
    models = _Admission(storage, options)
    admitted: list[tuple[ModelRow, StateDraft]] = []
    heirs: list[exported_lineage.Heir] = []
    taken: list[readings.Taken] = []
    for file in batch:
        fresh = [d for d in file.drafts if d.id not in present and d.id not in removed]
        try:
            models.require_agreement(file.drafts[0])
            if fresh:
                model = models.get_or_create(fresh)
                admitted += [(model, draft) for draft in fresh]
                present.update(draft.id for draft in fresh)
                if file.reading:
                    taken.append(readings.Taken(file.path, file.reading, model.name, fresh))
            if file.carried:
                heirs.append(exported_lineage.Heir(file.path, file.drafts[0].id, file.carried))
            if removed and any(draft.id in removed for draft in file.drafts):
                raise Skip("removed", "A State from it was removed. --restore brings it back.")
            if not fresh:
                raise _already_there(storage, file, options)
        except (Skip, Conflict, Incompatible, InvalidInput) as problem:
            add_notice(report, file.path, problem)
    write.insert_states(storage, admitted)
    readings.report(storage, taken, report)
    exported_lineage.store(storage, heirs, report, restore=options.restore)
    report.added += [draft.id for _, draft in admitted]
    report.new_models += [m.name for m in storage.models.all() if m.key not in known_models]


def _as_known(storage: Storage, file: DecodedFile) -> DecodedFile:
    """The user's word for the model is in the id, so try each word for it that was used before."""
    first = file.drafts[0]
    for word in storage.models.all_names(first.payload.source_model):
        drafts = file.under(word)
        if storage.states.present([drafts[0].id]) or storage.states.tombstones([drafts[0].id]):
            return replace(file, drafts=drafts)
    return file


def _already_there(storage: Storage, file: DecodedFile, options: IngestOptions) -> Skip | Conflict:
    state = storage.states.by_id(file.drafts[0].id) if options.as_model else None
    if state and state.model != storage.models.canonical_name(options.as_model or ""):
        return Conflict(
            f"It is already in the store, under {state.model}. To move it, remove its States and "
            "ingest it with --restore and --as-model."
        )
    return Skip("present", "It is already in the store.")


class _Admission:
    """Which model each file goes to. A folder's files mostly agree, so answers are kept."""

    def __init__(self, storage: Storage, options: IngestOptions) -> None:
        self._storage = storage
        self._options = options
        self._admitted: dict[tuple[str, int, int], ModelRow] = {}

    def require_agreement(self, draft: StateDraft) -> None:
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

    def get_or_create(self, drafts: list[StateDraft]) -> ModelRow:
        payload = drafts[0].payload
        model = self._options.as_model or payload.source_model
        key = (model, payload.tensor.shape[1], max(draft.layer for draft in drafts))
        if key not in self._admitted:
            self._admitted[key] = self._storage.models.get_or_create(
                names.model_string(model), *key[1:]
            )
        return self._admitted[key]
