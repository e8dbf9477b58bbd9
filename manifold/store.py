"""The one way in. It wires the parts together and holds no logic of its own."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from manifold import limits
from manifold.backup.status import status
from manifold.derive.calls import Derive
from manifold.export import local
from manifold.export.calls import ExportCalls
from manifold.ingest import manual_edits, pipeline, sources
from manifold.ingest.find import FileFinder, Progress
from manifold.ingest.sources import Paths, SourceFile
from manifold.lineage.lineage import Lineage
from manifold.runs import receipts, recording
from manifold.runs.calls import EngineCalls
from manifold.schemas import tensors
from manifold.schemas.backup import Status, Transfer, require_folder
from manifold.schemas.base import validated
from manifold.schemas.exchanges import Recorded, Recording
from manifold.schemas.exports import Place
from manifold.schemas.health import Erasure, Verification
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.schemas.literals import (
    ConversationFilter,
    LayerNumbering,
    Metric,
    Policy,
    RowMetric,
    Site,
)
from manifold.schemas.mounts import MountReport, Receipt, ReportFields, require_verified
from manifold.schemas.recall import Kinds, Offer, RecallOptions, RecallQuery, TextHit, TextQuery
from manifold.schemas.recipes import Derivation, Derived
from manifold.schemas.responses import StatePage, all_pages
from manifold.schemas.search import Comparison, Filters, Hits, Pair, PositionHits, SearchQuery
from manifold.schemas.states import Model, Ref, Refs, Space, State, ref_list
from manifold.schemas.turns import StoredProposition, Tokens, Turn
from manifold.search import positions
from manifold.search.searcher import Searcher
from manifold.storage import Storage, browse, conversations, refs

if TYPE_CHECKING:
    from manifold.recall.language import Language


def open(path: str | os.PathLike[str], *, create: bool = True) -> "Store":
    """Open the store in the folder `path`, creating it if it is missing."""
    require_folder(os.fspath(path))
    return Store(Storage(Path(path).expanduser().resolve(), create=create))


class Store(EngineCalls, ExportCalls):
    """A folder of States. Any number of threads and processes may use one at once.

    A call that returns has put its change on disk. Get one with `manifold.open`.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._searcher = Searcher(storage)
        self.path = storage.root
        self.lineage = Lineage(storage)
        self.derive = Derive(self.get, self._derive)

    @cached_property
    def _language(self) -> "Language":
        from manifold.recall.language import Language

        return Language(self.storage, self._searcher)

    def __repr__(self) -> str:
        return f"<Store {self.path}>"

    def __len__(self) -> int:
        return self.storage.states.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of files and memory. There is nothing to flush."""
        self._searcher.close()
        self.storage.close()

    def ingest(
        self,
        paths: Paths,
        model: str | None = None,
        layer: int | None = None,
        *,
        as_model: str | None = None,
        conversation_prefix: str = "",
        restore: bool = False,
        dry_run: bool = False,
        key: str | None = None,
        axes: str | Iterable[str] | None = None,
        layers: str | Iterable[int] | None = None,
        numbering: LayerNumbering | None = None,
        blocks: int | None = None,
        policy: Policy | None = None,
        mask: str | None = None,
        site: Site | None = None,
        endpoint_url: str | None = None,
        ray: str | None = None,
        progress: Progress | None = None,
    ) -> IngestReport:
        """Read activations, alias files and transcripts from files, folders and s3:// URLs.

        A bad file goes into the report's `failed` and the rest go on. `model` and `layer` only
        fill in what a file omits, and `as_model` overrides it. `restore` revives what you removed.
        `key` to `site` say what a file of arrays does not; docs/formats.md explains them.
        `endpoint_url` is for R2 and its like, and `ray` is a cluster to spread the work over.
        """
        general = model, layer, as_model, conversation_prefix, restore, dry_run
        layout = key, axes, layers, numbering, blocks, policy, mask, site
        options = IngestOptions.of(*general, *layout)
        inputs = FileFinder(endpoint_url)
        return pipeline.ingest_paths(self.storage, inputs, paths, options, ray, progress)

    def add(
        self,
        tensor: object,
        model: str,
        layer: int,
        name: str | None = None,
        parents: Ref | Iterable[Ref] = (),
        policy: Policy | None = None,
        origin: str | None = None,
        *,
        site: Site = "residual",
        session: str | None = None,
    ) -> State:
        """Store a numpy or torch tensor, [width] or [rows, width]; more than one row is a trace.

        Each call makes a new State, unless it repeats an earlier call's tensor and `origin`.
        """
        provenance = manual_edits.AddOptions(model, layer, policy, origin, site, session)
        return manual_edits.add(self.storage, tensor, provenance, name, parents)

    def add_many(
        self,
        matrix: object,
        model: str,
        layer: int,
        *,
        policy: Policy | None = None,
        origin: str | None = None,
        site: Site = "residual",
        session: str | None = None,
    ) -> list[str]:
        """Store a State for each row, all or none, and return their ids in order."""
        provenance = manual_edits.AddOptions(model, layer, policy, origin, site, session)
        return manual_edits.add_many(self.storage, matrix, provenance)

    def get(self, ref: Ref) -> State:
        """The State with this name, id, id prefix or request id. `REF@31` picks a layer."""
        return refs.resolve(self.storage, ref)

    def states(
        self,
        model: str | None = None,
        named_only: bool = False,
        *,
        layer: int | None = None,
        site: Site | None = None,
    ) -> list[State]:
        """Every State that fits, in order of arrival."""
        page = partial(self.page, model, named_only, layer=layer, site=site, limit=limits.PAGE)
        return all_pages(lambda after: page(after=after))

    def page(
        self,
        model: str | None = None,
        named_only: bool = False,
        *,
        layer: int | None = None,
        site: Site | None = None,
        after: str | None = None,
        limit: int = 1000,
    ) -> StatePage:
        """One page of `states`. Pass its `next` as `after` to get the following one."""
        return browse.list_states(self.storage, model, layer, site, named_only, after, limit)

    def select(self, selection: Refs) -> list[State]:
        """The States that refs and patterns such as `conversation/happy*@12` mean, each once."""
        return refs.select(self.storage, ref_list(selection))

    def _tensors(self, states: Sequence[State]) -> list[tensors.Array]:
        return local.read_tensors(self.storage, states)

    def _places(self, states: Sequence[State]) -> list[Place]:
        return local.read_places(self.storage, states)

    def _sigcap(self, state: State) -> bytes:
        return local.read_deposit(self.storage, state)

    def _derive(self, derivation: Derivation) -> Derived:
        from manifold.derive import writer

        return writer.derive(self.storage, derivation)

    def name(self, ref: Ref, name: str | None) -> State:
        """Name or rename a State; None takes its name away. Raises Conflict if it is in use."""
        return manual_edits.rename(self.storage, ref, name)

    def remove(self, ref: Ref) -> State:
        """Remove a State. Its children become `broken`, and ingest does not bring it back."""
        return manual_edits.remove(self.storage, ref)

    def remove_many(self, selection: Refs) -> list[State]:
        """Remove every State that `select` would give, all or none."""
        return manual_edits.remove_many(self.storage, selection)

    def erase(self, ref: Ref) -> Erasure:
        """Remove a State, and take its tensor and its turns' text off the disk for good.

        It may have been removed already. Look at `remains`. Backups keep their copy.
        """
        from manifold.health import erasure

        return erasure.erase(self.storage, ref)

    def verify(self, *, repair: bool = False, progress: Progress | None = None) -> Verification:
        """Read everything, and name what is damaged. A repair deletes nothing that it lacks."""
        from manifold.health import verification

        return verification.verify(self.storage, repair=repair, progress=progress)

    def forget(self, conversation: str) -> int:
        """Drop a conversation's turns and turn edges, so that a corrected transcript can be read.

        Its States stay. Returns how many turns went.
        """
        return manual_edits.forget_conversation(self.storage, conversation)

    def neighbors(
        self,
        ref: Ref,
        k: int = 10,
        metric: Metric = "cosine",
        named_only: bool = False,
        *,
        conversation: ConversationFilter | None = None,
        approximate: bool = False,
        **filters: Unpack[Filters],
    ) -> Hits:
        """The k nearest States in the same space, exactly. The State itself is never among them."""
        ask = SearchQuery.of(k, metric, named_only, filters, approximate)
        return self._searcher.neighbors(ref, ask, conversation)

    def search(
        self,
        vector: object,
        model: str,
        layer: int,
        k: int = 10,
        metric: Metric = "cosine",
        named_only: bool = False,
        *,
        site: Site = "residual",
        approximate: bool = False,
        **filters: Unpack[Filters],
    ) -> Hits:
        """The k States nearest to a vector: exactly, unless you ask for `approximate`."""
        ask = SearchQuery.of(k, metric, named_only, filters, approximate)
        space = Space(model, layer, site)
        return self._searcher.search(tensors.as_query(vector), space, ask)[0]

    def search_many(
        self,
        vectors: object,
        model: str,
        layer: int,
        k: int = 10,
        metric: Metric = "cosine",
        named_only: bool = False,
        *,
        site: Site = "residual",
        approximate: bool = False,
        **filters: Unpack[Filters],
    ) -> list[Hits]:
        """`search` for each row of `vectors`, all on the same moment of the store."""
        ask = SearchQuery.of(k, metric, named_only, filters, approximate)
        if tensors.has_no_rows(vectors):
            return []
        space = Space(model, layer, site)
        return self._searcher.search(tensors.as_queries(vectors), space, ask)

    def search_positions(
        self, ref: Ref, row: int = -1, k: int = 10, metric: RowMetric = "cosine"
    ) -> PositionHits:
        """The rows, in all the traces of its space, that are nearest to one row of a State."""
        return positions.search(self.storage, ref, row, k, metric)

    def mutual_neighbors(
        self,
        model: str | None = None,
        layer: int | None = None,
        k: int = 1,
        metric: Metric = "cosine",
        named_only: bool = False,
        *,
        site: Site = "residual",
        **filters: Unpack[Filters],
    ) -> list[Pair]:
        """Pairs in which each State is among the other's k nearest, best first.

        `model` and `layer` may be left out where the store has only one that fits.
        """
        space = self._searcher.resolve_space(model, layer, site)
        return self._searcher.mutual_neighbors(
            space, SearchQuery.of(k, metric, named_only, filters)
        )

    def compare(self, a: Ref, b: Ref) -> Comparison:
        """Two States of one space, under every metric."""
        return self._searcher.compare(a, b)

    def search_text(
        self,
        text: str,
        k: int = 10,
        *,
        kind: Kinds = None,
        speaker: str | None = None,
        conversation: str | None = None,
        within: Ref | None = None,
        semantic: bool = False,
    ) -> list[TextHit]:
        """The turns that best match plain text, each with its matching propositions and States."""
        filters = {"kind": kind, "speaker": speaker, "conversation": conversation, "within": within}
        question = validated(TextQuery, text=text, k=k, semantic=semantic, **filters)
        return self._language.texts.search(question)

    def recall(
        self,
        text: str | None = None,
        model: str | None = None,
        *,
        within: Ref | None = None,
        k: int = 5,
        **options: Unpack[RecallOptions],
    ) -> list[Offer]:
        """States that the caller could mount, each with its evidence and a plan or a reason.

        Ask by text, by `ref=`, by `vector=`, or by text and one of the others. `within` keeps to
        that State and its recorded ancestors, and raises NoAncestry rather than look further.
        """
        question = validated(RecallQuery, text=text, model=model, within=within, k=k, **options)
        return self._language.recall.offers(question)

    def receipts(self, ref: Ref | None = None, *, limit: int = 1000) -> list[Receipt]:
        """The newest receipts, in order: all, or those of a source, a child or a receipt's id."""
        return receipts.find(self.storage, ref, limit)

    def report_mount(self, source: Ref, **fields: Unpack[ReportFields]) -> Receipt:
        """Record a mount that an engine made by itself. Raises Unverified, after recording it."""
        receipt = receipts.store_reported(
            self.storage, validated(MountReport, source=source, **fields)
        )
        require_verified([receipt])
        return receipt

    def _record(self, what: Recording, deposits: Sequence[SourceFile]) -> Recorded:
        return recording.record(self.storage, what, deposits)

    def turns(self, conversation: str) -> list[Turn]:
        """A conversation's turns, in order."""
        return conversations.turns(self.storage, conversation)

    def tokens(self, conversation: str, position: int) -> Tokens:
        """A turn's token ids, and their text if the tokenizer is in the Hugging Face cache."""
        return conversations.tokens(self.storage, conversation, position)

    def propositions(self, conversation: str | None = None) -> list[StoredProposition]:
        """The stored propositions of one conversation, or of all."""
        return self._language.propositions(conversation)

    def import_propositions(self, file: str | os.PathLike[str] | bytes) -> int:
        """Replace the propositions of the turns that a JSON Lines file names, and count them."""
        return self._language.import_propositions(sources.read_bytes(file))

    def extract_again(self, *, replace_imported: bool = False) -> int:
        """Extract every turn's propositions again. A new extractor does this unasked."""
        return self._language.extract_again(replace_imported)

    def push(
        self,
        url: str | None = None,
        *,
        endpoint_url: str | None = None,
        progress: Progress | None = None,
    ) -> Transfer:
        """Back up to `s3://bucket/prefix`, by default the last one used, while writers go on.

        Raises Conflict if the store does not descend from the newest snapshot there.
        """
        from manifold.backup.push import push

        return push(self.storage, url, endpoint_url, progress)

    def pull(
        self,
        url: str | None = None,
        *,
        snapshot: int | None = None,
        endpoint_url: str | None = None,
        progress: Progress | None = None,
    ) -> Transfer:
        """Become a backup's newest snapshot, or the one given. Raises Conflict if work would go."""
        from manifold.backup.pull import pull

        return pull(self.storage, url, snapshot, endpoint_url, progress)

    def status(self) -> Status:
        """What is not yet backed up. It needs no network."""
        return status(self.storage)

    def models(self) -> list[Model]:
        """Every model, with its width, aliases and States per layer."""
        with self.storage.read():
            return [self.storage.models.describe(row) for row in self.storage.models.all()]

    def declare_model(
        self, name: str, width: int, blocks: int | None = None, architecture: str | None = None
    ) -> Model:
        """Fix a model's width before its first State, or record its blocks and architecture."""
        with self.storage.write():
            return self.storage.models.declare(name, width, blocks, architecture)

    def alias_model(self, alias: str, model: str) -> Model:
        """Say that a path or another name means `model`. No id changes."""
        with self.storage.write():
            return self.storage.models.alias(alias, model)

    def rename_model(self, model: str, name: str) -> Model:
        """Give a model a new name. The old one stays as an alias, and no id changes."""
        with self.storage.write():
            return self.storage.models.rename(model, name)

    def remove_model(self, model: str) -> Model:
        """Remove a model and every State of it."""
        return manual_edits.remove_model(self.storage, model)
