"""A store's calls, over HTTP. A test holds their signatures to Store's."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Self, Unpack

from manifold import limits, validation
from manifold.api import bodies
from manifold.api.client.lineage import RemoteLineage
from manifold.api.client.transport import Transport, state_path
from manifold.codecs import safetensors
from manifold.derive.calls import Derive
from manifold.errors import InvalidInput
from manifold.export.calls import ExportCalls
from manifold.ingest import sources, uploads
from manifold.ingest.find import FileFinder, Progress
from manifold.ingest.sources import Paths, SourceFile
from manifold.runs import recording
from manifold.runs.calls import EngineCalls
from manifold.schemas import responses, tensors
from manifold.schemas.backup import Status
from manifold.schemas.base import validated
from manifold.schemas.exchanges import Recorded, Recording
from manifold.schemas.exports import Place, Places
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
from manifold.schemas.mounts import MountReport, Receipt, ReportFields
from manifold.schemas.recall import Kinds, Offer, RecallOptions, RecallQuery, TextHit, TextQuery
from manifold.schemas.recipes import Derivation, Derived
from manifold.schemas.search import Comparison, Filters, Hits, Pair, PositionHits, SearchQuery
from manifold.schemas.states import Model, Ref, Refs, State, ref_list, ref_text
from manifold.schemas.turns import StoredProposition, Tokens, Turn


def connect(
    url: str = "http://127.0.0.1:8750", api_key: str | None = None, *, timeout: float = 600
) -> "RemoteStore":
    """The store that `manifold serve` offers at `url`."""
    return RemoteStore(Transport(url, api_key, timeout))


class RemoteStore(EngineCalls, ExportCalls):
    """The calls, results and errors of `Store`, which documents them. `ingest` uploads."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._call = transport.call
        self.url = transport.url
        self.lineage = RemoteLineage(transport)
        self.derive = Derive(self.get, self._derive)

    def __repr__(self) -> str:
        return f"<RemoteStore {self.url}>"

    def __len__(self) -> int:
        return self.page(limit=1).total

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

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
        general = model, layer, as_model, conversation_prefix, restore, dry_run
        layout = key, axes, layers, numbering, blocks, policy, mask, site
        options = IngestOptions.of(*general, *layout)
        if ray is not None:
            raise InvalidInput(
                "Ray's workers write to the store's folder, which a server does not offer. Use "
                "manifold.open on a machine that has the folder, or leave `ray` out."
            )
        report = IngestReport()
        files = FileFinder(endpoint_url).find_and_read(paths, report, progress)
        return self._upload(files, options, report)

    def _upload(
        self, files: Iterable[SourceFile], options: IngestOptions, report: IngestReport
    ) -> IngestReport:
        for archive in uploads.pack(files, report):
            report.extend(self._call(IngestReport, "POST", "/v1/ingest", options, archive))
        return report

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
        shared = _provenance(model, layer, policy, origin, site, session)
        new = validated(bodies.NewState, name=name, parents=ref_list(parents), **dict(shared))
        return self._call(State, "POST", "/v1/tensors", new, _file(tensor))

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
        new = _provenance(model, layer, policy, origin, site, session)
        if tensors.has_no_rows(matrix):
            return []
        return self._call(responses.IdList, "POST", "/v1/tensors/rows", new, _file(matrix)).ids

    def get(self, ref: Ref) -> State:
        return self._call(State, "GET", state_path(ref))

    def states(
        self,
        model: str | None = None,
        named_only: bool = False,
        *,
        layer: int | None = None,
        site: Site | None = None,
    ) -> list[State]:
        page = partial(self.page, model, named_only, layer=layer, site=site, limit=limits.PAGE)
        return responses.all_pages(lambda after: page(after=after))

    def page(
        self,
        model: str | None = None,
        named_only: bool = False,
        *,
        layer: int | None = None,
        site: Site | None = None,
        after: str | None = None,
        limit: int = 1000,
    ) -> responses.StatePage:
        space = {"model": model, "layer": layer, "site": site}
        query = space | {"named_only": named_only, "after": after, "limit": limit}
        return self._call(responses.StatePage, "GET", "/v1/states", query)

    def select(self, selection: Refs) -> list[State]:
        body = validated(bodies.Selection, selection=ref_list(selection))
        return self._call(responses.StateList, "POST", "/v1/select", send=body).states

    def _places(self, states: Sequence[State]) -> list[Place]:
        body = validated(bodies.Selection, selection=ref_list(states))
        return self._call(Places, "POST", "/v1/places", send=body).places

    def _tensors(self, states: Sequence[State]) -> list[tensors.Array]:
        return self._transport.tensors(states)

    def _sigcap(self, state: State) -> bytes:
        return self._transport.deposit(state)[0]

    def _derive(self, derivation: Derivation) -> Derived:
        return self._call(Derived, "POST", "/v1/derive", send=derivation)

    def name(self, ref: Ref, name: str | None) -> State:
        new = validated(bodies.NewName, name=name)
        return self._call(State, "PUT", state_path(ref, "/name"), send=new)

    def remove(self, ref: Ref) -> State:
        return self._call(State, "DELETE", state_path(ref))

    def remove_many(self, selection: Refs) -> list[State]:
        body = validated(bodies.Selection, selection=ref_list(selection))
        return self._call(responses.StateList, "POST", "/v1/remove", send=body).states

    def erase(self, ref: Ref) -> Erasure:
        return self._call(Erasure, "POST", state_path(ref, "/erase"))

    def verify(self, *, repair: bool = False, progress: Progress | None = None) -> Verification:
        return self._call(Verification, "POST", "/v1/verify", {"repair": repair})

    def forget(self, conversation: str) -> int:
        return self._call(
            responses.Count, "DELETE", "/v1/conversations", _named(conversation)
        ).count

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
        asked = _asked(SearchQuery.of(k, metric, named_only, filters, approximate))
        question = validated(bodies.NeighborsQuestion, conversation=conversation, **asked)
        path = state_path(ref, "/neighbors")
        return self._call(responses.Neighbors, "GET", path, question).hits()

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
        ask = SearchQuery.of(k, metric, named_only, filters, approximate)
        asked = _asked(ask, model=model, layer=layer, site=site)
        question = validated(
            bodies.VectorQuestion, vector=tensors.as_query(vector)[0].tolist(), **asked
        )
        return self._call(responses.Neighbors, "POST", "/v1/search", send=question).hits()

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
        ask = SearchQuery.of(k, metric, named_only, filters, approximate)
        asked = _asked(ask, model=model, layer=layer, site=site)
        if tensors.has_no_rows(vectors):
            return []
        question = validated(bodies.SpaceQuestion, **asked)
        file = _file(tensors.as_queries(vectors))
        found = self._call(responses.NeighborsList, "POST", "/v1/search/rows", question, file)
        return [result.hits() for result in found.results]

    def search_positions(
        self, ref: Ref, row: int = -1, k: int = 10, metric: RowMetric = "cosine"
    ) -> PositionHits:
        query = {"row": row, "k": k, "metric": metric}
        return self._call(PositionHits, "GET", state_path(ref, "/positions"), query)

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
        ask = SearchQuery.of(k, metric, named_only, filters)
        asked = _asked(ask, model=model, layer=layer, site=site)
        question = validated(bodies.MutualQuestion, **asked)
        return self._call(responses.PairList, "GET", "/v1/mutual-neighbors", question).pairs

    def compare(self, a: Ref, b: Ref) -> Comparison:
        return self._call(Comparison, "GET", "/v1/compare", {"a": ref_text(a), "b": ref_text(b)})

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
        filters = {"kind": kind, "speaker": speaker, "conversation": conversation, "within": within}
        question = validated(TextQuery, text=text, k=k, semantic=semantic, **filters)
        return self._call(responses.TextHits, "POST", "/v1/search/text", send=question).hits

    def recall(
        self,
        text: str | None = None,
        model: str | None = None,
        *,
        within: Ref | None = None,
        k: int = 5,
        **options: Unpack[RecallOptions],
    ) -> list[Offer]:
        question = validated(RecallQuery, text=text, model=model, within=within, k=k, **options)
        return self._call(responses.OfferList, "POST", "/v1/recall", send=question).offers

    def receipts(self, ref: Ref | None = None, *, limit: int = 1000) -> list[Receipt]:
        query = {"ref": None if ref is None else ref_text(ref), "limit": limit}
        return self._call(responses.ReceiptList, "GET", "/v1/receipts", query).receipts

    def report_mount(self, source: Ref, **fields: Unpack[ReportFields]) -> Receipt:
        report = validated(MountReport, source=source, **fields)
        return self._call(Receipt, "POST", "/v1/receipts", send=report)

    def _record(self, what: Recording, deposits: Sequence[SourceFile]) -> Recorded:
        report = self._upload(deposits, IngestOptions(as_model=what.as_model), IngestReport())
        recorded = self._call(Recorded, "POST", "/v1/exchanges", send=what)
        recording.raise_for_failures(report)
        return recorded

    def turns(self, conversation: str) -> list[Turn]:
        return self._call(responses.TurnList, "GET", "/v1/turns", _named(conversation)).turns

    def tokens(self, conversation: str, position: int) -> Tokens:
        turn = _named(conversation) | {"position": position}
        return self._call(Tokens, "GET", "/v1/turns/tokens", turn)

    def propositions(self, conversation: str | None = None) -> list[StoredProposition]:
        query = None if conversation is None else _named(conversation)
        return self._call(responses.PropositionList, "GET", "/v1/propositions", query).propositions

    def import_propositions(self, file: str | os.PathLike[str] | bytes) -> int:
        content = sources.read_bytes(file)
        return self._call(responses.Count, "POST", "/v1/propositions", send=content).count

    def extract_again(self, *, replace_imported: bool = False) -> int:
        query = {"replace_imported": replace_imported}
        return self._call(responses.Count, "POST", "/v1/propositions/extract", query).count

    def status(self) -> Status:
        return self._call(Status, "GET", "/v1/status")

    def models(self) -> list[Model]:
        return self._call(responses.ModelList, "GET", "/v1/models").models

    def declare_model(
        self, name: str, width: int, blocks: int | None = None, architecture: str | None = None
    ) -> Model:
        declaration = validated(
            bodies.Declaration, name=name, width=width, blocks=blocks, architecture=architecture
        )
        return self._call(Model, "POST", "/v1/models", send=declaration)

    def alias_model(self, alias: str, model: str) -> Model:
        change = validated(bodies.ModelAlias, alias=alias, model=model)
        return self._call(Model, "POST", "/v1/models/alias", send=change)

    def rename_model(self, model: str, name: str) -> Model:
        change = validated(bodies.ModelRename, model=model, name=name)
        return self._call(Model, "POST", "/v1/models/rename", send=change)

    def remove_model(self, model: str) -> Model:
        return self._call(Model, "DELETE", "/v1/models", {"model": model})


def _named(conversation: str) -> dict[str, object]:
    return {"conversation": validation.label(conversation, "A conversation")}


def _file(tensor: object) -> bytes:
    return safetensors.encode({"tensor": tensors.as_matrix(tensor)})


def _provenance(model: str, layer: int, *values: object) -> bodies.NewRows:
    fields = zip(
        bodies.NewRows.model_fields, (model, validation.layer_number(layer), *values), strict=True
    )
    return validated(bodies.NewRows, **dict(fields))


def _asked(ask: SearchQuery, **more: object) -> dict[str, Any]:
    fields = {"k": ask.k, "metric": ask.metric, **ask.among._asdict(), **more}
    return fields | ({"approximate": True} if ask.approximate else {})
