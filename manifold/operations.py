"""Every operation on a store, with its HTTP route.

`Store` runs these functions in process, the server makes a route of each, the client calls those
routes, and the MCP tools take their arguments from them. `backend.Operation` says how a signature
becomes a request. Heavy modules are imported on use, so that a quick command stays quick.
"""

from collections.abc import Callable
from typing import Annotated, Any, Concatenate

from pydantic import Field, GetPydanticSchema

from manifold import limits, validation
from manifold.backend import (
    InHeader,
    LocalBackend,
    LocalOnly,
    Method,
    Operation,
    P,
    R,
    Request,
    Upload,
)
from manifold.backup.status import status
from manifold.errors import InvalidInput, NoAncestry, TooLarge, error_class
from manifold.ingest import annotations, manual_edits, pipeline, uploads
from manifold.ingest.find import Progress
from manifold.ingest.sources import SourceFile
from manifold.lineage import edge_sync, links
from manifold.merge.records import Applied, Batch, Bundle, BundleQuery, MergePlan
from manifold.runs import checkpoint_records, history, prompts, receipts, recording
from manifold.schemas import responses, tensors
from manifold.schemas.backup import Pruning, Status
from manifold.schemas.base import FailFastList, Label
from manifold.schemas.checkpoints import (
    Chain,
    Checkpoint,
    CheckpointDraft,
    CheckpointList,
    ResumeReceipt,
    StoredFile,
)
from manifold.schemas.erasure import Erasure
from manifold.schemas.exchanges import CheckpointQuery, MemoryQuery, Recorded, Recording
from manifold.schemas.exports import Places
from manifold.schemas.health import Verification
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.schemas.lineage import Edge, Walk
from manifold.schemas.literals import ConversationFilter, EdgeKind, Metric, Policy, RowMetric, Site
from manifold.schemas.memories import FoundPassages, Recalled
from manifold.schemas.metadata import Changes, LabelList, Labels
from manifold.schemas.mounts import MountReport, Receipt, require_verified
from manifold.schemas.recall import RecallQuery, TextQuery
from manifold.schemas.recipes import Derivation, Derived
from manifold.schemas.retention import Removal
from manifold.schemas.scopes import Viewer
from manifold.schemas.search import (
    CaptureSettings,
    Comparison,
    PositionHits,
    SearchFilters,
    SearchQuery,
)
from manifold.schemas.states import Model, Space, State
from manifold.schemas.turns import (
    ChatHistory,
    ConversationList,
    ConversationPage,
    History,
    Tokens,
    Turn,
)
from manifold.schemas.where import Where, WithExperiments, parse
from manifold.storage import browse, checkpoints, refs
from manifold.storage import conversations as stored_conversations

OPERATIONS: list[Operation[..., Any]] = []


def operation(
    method: Method,
    path: str,
    tag: str,
    *,
    json: bool = False,
    read_only: bool = False,
    queue: str | None = None,
) -> Callable[[Callable[Concatenate[LocalBackend, P], R]], Operation[P, R]]:
    """Declare a function as an operation.

    Args:
        method: The route's HTTP method.
        path: The route's path.
        tag: The route's group in the OpenAPI document.
        json: Send the arguments as a JSON body, not in the query.
        read_only: Let a read key and a replica call it. A GET is always read-only.
        queue: A server runs the operations of one queue one at a time, as each takes much memory.
    """

    def declare(function: Callable[Concatenate[LocalBackend, P], R]) -> Operation[P, R]:
        only_reads = read_only or method == "GET"
        declared = Operation(function, method, path, tag, json, only_reads, queue)
        OPERATIONS.append(declared)
        return declared

    return declare


def _max_queries(arguments: Any) -> int:
    return limits.REPLY_HITS // validation.whole_number(arguments["k"], "k", 1, limits.NEIGHBORS)


File = Annotated[bytes, Upload()]
Tensor = Annotated[object, Upload(max_rows=lambda _: limits.ROWS)]
StateRows = Annotated[object, Upload(max_rows=lambda _: limits.UPLOADED_STATES)]
QueryRows = Annotated[object, Upload(max_rows=_max_queries)]

_FLOATS = Annotated[FailFastList[float], Field(max_length=limits.WIDTH)]
Vector = Annotated[object, GetPydanticSchema(lambda _, handler: handler.generate_schema(_FLOATS))]
"""An array in process, and a list of numbers in JSON."""

Selection = Annotated[FailFastList[Label], Field(max_length=limits.SELECTED)]
Cursor = Annotated[str | None, Field(description="The `next` of the page before.")]
EdgeKinds = Annotated[list[EdgeKind] | None, Field(description="Follow only these kinds of edge.")]
SeenFrom = Annotated[
    str | None, Field(description="See only what this scope may; if empty, what has no scope.")
]
Whose = Annotated[
    str | None, Field(description="Whose conversation the name means; if empty, an unscoped one.")
]
SearchMetric = Annotated[
    Metric, Field(description="`standardized` keeps a few huge dimensions from deciding.")
]
WhichConversation = Annotated[
    ConversationFilter | None,
    Field(description="Keep to the State's own conversation, or to the others."),
]


class Link(Request):
    """An edge to declare."""

    parent: str
    child: str


# Adding States


@operation("POST", "/v1/states", "ingest")
def upload_deposit(local: LocalBackend, file: File, options: IngestOptions) -> IngestReport:
    """Ingest one sigcap file. A refusal is an error reply."""
    source = SourceFile("upload", "deposit", file)
    report = pipeline.ingest(local.storage, [source], options, IngestReport())
    for failure in report.failed:
        if failure.path == source.path:
            raise error_class(failure.code)(failure.reason)
    return report


@operation("POST", "/v1/ingest", "ingest")
def upload_files(local: LocalBackend, file: File, options: IngestOptions) -> IngestReport:
    """Ingest an uncompressed tar archive, or one file of any known kind.

    The reply is 200 even if files were refused; see its `failed`.
    """
    report = IngestReport()
    return pipeline.ingest(local.storage, uploads.unpack(file, report), options, report)


@operation("POST", "/v1/tensors", "ingest")
def add_tensor(
    local: LocalBackend,
    tensor: Tensor,
    model: str,
    layer: int,
    policy: Policy | None = None,
    origin: str | None = None,
    site: Site = "residual",
    session: str | None = None,
    name: str | None = None,
    parents: list[str] = [],  # noqa: B006 - never changed, and the route's documented default
    labels: InHeader[list[Labels] | None] = None,
) -> responses.AddedState:
    """Store the one tensor in a safetensors file as a State.

    A parent given by its full id may arrive later, and `warnings` names each that has not.
    The header's `manifold.labels` may hold `[{"text": "...", "metadata": {...}}]`, as JSON text.
    """
    options = manual_edits.AddOptions(model, layer, policy, origin, site, session)
    state = manual_edits.add(local.storage, tensor, options, name, parents, labels)
    edges = local.storage.edges.into(state.id) if state.ancestry == "broken" else []
    asked = [(edge.parent, state.id) for edge in edges if edge.parent in parents]
    return responses.AddedState.of(state, links.missing_parent_warnings(local.storage, asked))


@operation("POST", "/v1/tensors/rows", "ingest")
def add_rows(
    local: LocalBackend,
    matrix: StateRows,
    model: str,
    layer: int,
    policy: Policy | None = None,
    origin: str | None = None,
    site: Site = "residual",
    session: str | None = None,
    labels: InHeader[list[Labels] | None] = None,
) -> responses.IdList:
    """Store a State for each row of the one tensor in a safetensors file.

    The header's `manifold.labels` may list a `text` and `metadata` for each row, as JSON text.
    """
    options = manual_edits.AddOptions(model, layer, policy, origin, site, session)
    return responses.IdList(ids=manual_edits.add_many(local.storage, matrix, options, labels))


@operation("POST", "/v1/derive", "derive", json=True)
def derive(local: LocalBackend, derivation: Derivation) -> Derived:
    """Store the State that a recipe gives, with its inputs as parents."""
    from manifold.derive import writer

    return writer.derive(local.storage, derivation)


# Looking up, naming and removing States


@operation("GET", "/v1/states/{ref}", "states")
def get_state(local: LocalBackend, ref: str, scope: SeenFrom = None) -> State:
    """Get the State with this name, id, id prefix or request id. `REF@31` picks a layer."""
    return refs.resolve(local.storage, ref, Viewer.parse(scope))


@operation("GET", "/v1/states", "states")
def list_states(
    local: LocalBackend,
    model: str | None = None,
    layer: int | None = None,
    site: Site | None = None,
    named_only: bool = False,
    after: Cursor = None,
    limit: int = 1000,
    where: Where = None,
    newest_first: bool = False,
) -> responses.StatePage:
    """Get a page of States, in order of arrival or its reverse."""
    return browse.list_states(
        local.storage, model, layer, site, named_only, where, after, limit, newest_first
    )


@operation("POST", "/v1/select", "states", json=True, read_only=True)
def select(
    local: LocalBackend,
    selection: Selection | None = None,
    scope: Whose = None,
    where: Where = None,
) -> responses.StateList:
    """List the States that refs and patterns such as `conversation/happy*@12` mean."""
    if (viewer := Viewer.parse(scope)) is None:
        return responses.StateList(states=refs.select(local.storage, selection, where=where))
    found = stored_conversations.select_to_remove(local.storage, selection, where, viewer)
    return responses.StateList(states=found)


@operation("POST", "/v1/select/ids", "states", json=True, read_only=True)
def select_ids(
    local: LocalBackend, selection: Selection | None = None, where: Where = None
) -> responses.IdList:
    """List only the ids that a selection means, however many there are."""
    return responses.IdList(ids=refs.select_ids(local.storage, selection, where))


@operation("POST", "/v1/places", "states", json=True, read_only=True)
def places(local: LocalBackend, selection: Selection) -> Places:
    """Get where each of these States was in its file, and its token ids."""
    states = refs.select(local.storage, selection)
    if len(states) > limits.FETCHED:
        raise TooLarge(f"That is over {limits.FETCHED} States. Ask for fewer.")
    return Places(places=local.read_places(states))


@operation("POST", "/v1/labels", "states", json=True, read_only=True)
def get_labels(
    local: LocalBackend,
    ids: Selection,
    unscoped_only: Annotated[bool, Field(description="Give none for a State in a scope.")] = False,
    key: Annotated[str | None, Field(description="Give only this key, and no text.")] = None,
) -> LabelList:
    """Get the text and the metadata of the States with these full ids, in order."""
    read = local.storage.read_unscoped_labels if unscoped_only else local.storage.read_labels
    if key is None:
        return LabelList(labels=read(ids))
    found = ({key: each.metadata[key]} if key in each.metadata else {} for each in read(ids))
    return LabelList(labels=[Labels(metadata=own) for own in found])


@operation("GET", "/v1/edits", "states")
def count_edits(
    local: LocalBackend, model: str, layer: int, site: Site = "residual"
) -> responses.Count:
    """Get a number that rises when a State of the space is renamed, annotated or removed."""
    space = Space(model, validation.layer_number(layer), site)
    return responses.Count(count=local.count_edits(space))


@operation("POST", "/v1/annotate", "states", json=True)
def annotate(
    local: LocalBackend,
    metadata: Changes | FailFastList[Changes],
    selection: Selection | None = None,
    where: Where = None,
) -> responses.Count:
    """Set labels of a selection, or from a list those of each State. Null removes one."""
    return responses.Count(count=annotations.annotate(local.storage, selection, where, metadata))


@operation("PUT", "/v1/states/{ref}/name", "states", json=True)
def name_state(local: LocalBackend, ref: str, name: str | None) -> State:
    """Name or rename a State; null takes its name away."""
    return manual_edits.rename(local.storage, ref, name)


@operation("DELETE", "/v1/states/{ref}", "states")
def remove_state(local: LocalBackend, ref: str) -> State:
    """Remove a State. Its children become `broken`."""
    return manual_edits.remove(local.storage, ref)


@operation("POST", "/v1/remove", "states", json=True)
def remove_many(
    local: LocalBackend,
    selection: Selection | None = None,
    scope: Whose = None,
    where: Where = None,
) -> responses.StateList:
    """Remove every State of a selection, all or none."""
    removed = manual_edits.remove_many(local.storage, selection, where, Viewer.parse(scope))
    return responses.StateList(states=removed)


# Search by vector


@operation("GET", "/v1/states/{ref}/neighbors", "search")
def neighbors(
    local: LocalBackend,
    /,
    ref: str,
    k: int = 10,
    metric: SearchMetric = "cosine",
    named_only: bool = False,
    conversation: WhichConversation = None,
    approximate: bool = False,
    **filters: object,
) -> responses.Neighbors:
    """Find the k nearest States in the same space."""
    query = SearchQuery.of(k, metric, named_only, filters, approximate)
    return responses.Neighbors.of(local.searcher.neighbors(ref, query, conversation))


@operation("POST", "/v1/search", "search", json=True, read_only=True)
def search(
    local: LocalBackend,
    /,
    vector: Vector,
    model: str,
    layer: int,
    site: Site = "residual",
    k: int = 10,
    metric: SearchMetric = "cosine",
    named_only: bool = False,
    approximate: bool = False,
    **filters: object,
) -> responses.Neighbors:
    """Find the k States nearest to a vector."""
    query = SearchQuery.of(k, metric, named_only, filters, approximate)
    (hits,) = local.searcher.search(tensors.as_query(vector), Space(model, layer, site), query)
    return responses.Neighbors.of(hits)


@operation("POST", "/v1/search/rows", "search", read_only=True)
def search_many(
    local: LocalBackend,
    /,
    vectors: QueryRows,
    model: str,
    layer: int,
    site: Site = "residual",
    k: int = 10,
    metric: SearchMetric = "cosine",
    named_only: bool = False,
    approximate: bool = False,
    **filters: object,
) -> responses.NeighborsList:
    """Search for each row of the one tensor in a safetensors file."""
    query = SearchQuery.of(k, metric, named_only, filters, approximate)
    if tensors.has_no_rows(vectors):
        return responses.NeighborsList(results=[])
    found = local.searcher.search(tensors.as_queries(vectors), Space(model, layer, site), query)
    return responses.NeighborsList(results=[responses.Neighbors.of(hits) for hits in found])


@operation("POST", "/v1/search/settings", "search", json=True, read_only=True)
def capture_settings(
    local: LocalBackend,
    /,
    model: str,
    layer: int | None = None,
    named_only: bool = False,
    **filters: object,
) -> CaptureSettings:
    """Say how the States that a search would choose from were captured, to make a query alike."""
    space = local.searcher.resolve_space(model, layer, "residual")
    return local.searcher.capture_settings(space, SearchQuery.of(1, "cosine", named_only, filters))


@operation("GET", "/v1/mutual-neighbors", "search")
def mutual_neighbors(
    local: LocalBackend,
    /,
    model: str | None = None,
    layer: int | None = None,
    site: Site = "residual",
    k: int = 1,
    metric: SearchMetric = "cosine",
    named_only: bool = False,
    **filters: object,
) -> responses.PairList:
    """Find the pairs in which each State is among the other's k nearest."""
    space = local.searcher.resolve_space(model, layer, site)
    query = SearchQuery.of(k, metric, named_only, filters)
    return responses.PairList(pairs=local.searcher.mutual_neighbors(space, query))


@operation("GET", "/v1/states/{ref}/positions", "search")
def search_positions(
    local: LocalBackend,
    ref: str,
    row: int = -1,
    k: int = 10,
    metric: RowMetric = "cosine",
    include_sinks: bool = False,
    where: Where = None,
    experiments: WithExperiments = False,
) -> PositionHits:
    """Find the rows, in all the traces of its space, that are nearest to one row of a State."""
    among = SearchFilters(where=parse(where), experiments=experiments)
    return local.position_search.search(ref, row, k, metric, among, include_sinks=include_sinks)


@operation("GET", "/v1/compare", "search")
def compare(local: LocalBackend, a: str, b: str) -> Comparison:
    """Score two States of one space under every metric."""
    return local.searcher.compare(a, b)


# Text: recall, turns and propositions


@operation("POST", "/v1/search/text", "recall", json=True, read_only=True)
def search_text(local: LocalBackend, query: TextQuery) -> responses.TextHits:
    """Find the turns that best match some plain text."""
    return responses.TextHits(hits=local.text_search.search(query))


@operation("POST", "/v1/recall", "recall", json=True, read_only=True)
def recall(local: LocalBackend, query: RecallQuery) -> responses.OfferList:
    """Find States of the caller's space, each with its evidence and a mount plan or a reason."""
    from manifold.recall.explanation import why_no_offer

    if (offers := local.retriever.offers(query)) or not query.explain:
        return responses.OfferList(offers=offers)
    reason = why_no_offer(local.storage, local.retriever, local.text_search, query)
    return responses.OfferList(offers=[], reason=reason)


@operation("POST", "/v1/recall/passages", "recall", json=True, read_only=True)
def find_passages(local: LocalBackend, query: MemoryQuery) -> FoundPassages:
    """Find the passages to put before a model for a chat request, each with its rows."""
    from manifold.runs import recalling

    return recalling.find(local.storage, local.retriever.memories, query)


@operation("GET", "/v1/recalled", "recall")
def recalled(local: LocalBackend, ref: str, scope: SeenFrom = None) -> Recalled:
    """Get the passages that were recalled for a reply, and how they were delivered."""
    from manifold.runs import recalling

    return recalling.read(local.storage, ref, Viewer.parse(scope))


@operation("GET", "/v1/turns", "recall")
def turns(local: LocalBackend, conversation: str, scope: Whose = None) -> responses.TurnList:
    """List a conversation's turns, in order."""
    name = stored_conversations.stored_name(local.storage, conversation, Viewer.parse(scope))
    return responses.TurnList(turns=browse.conversation_turns(local.storage, name))


@operation("GET", "/v1/turns/history", "recall")
def chat_history(local: LocalBackend, conversation: str, scope: SeenFrom = None) -> ChatHistory:
    """List the messages with which a conversation goes on, under its newest system prompt."""
    return prompts.chat_history(local.storage, conversation, Viewer.parse(scope))


@operation("GET", "/v1/history", "recall")
def get_history(local: LocalBackend, ref: str, scope: SeenFrom = None) -> History:
    """Get the messages that led to a State or a turn. Answers 409 `no_ancestry` at any gap."""
    return history.read(local.storage, ref, Viewer.parse(scope))


@operation("GET", "/v1/history/by-key", "recall")
def history_by_key(local: LocalBackend, key: Annotated[int, Field(ge=1, lt=2**63)]) -> History:
    """Get the messages that end with a turn, by the key that its recording gave."""
    return history.of_key(local.storage, key)


@operation("POST", "/v1/turns", "recall", json=True)
def remember(local: LocalBackend, text: str, scope: str | None = None) -> Turn:
    """Store a user's statement as a turn, in a conversation of its own."""
    return manual_edits.remember(local.storage, text, scope)


@operation("GET", "/v1/conversations", "recall")
def list_conversations(
    local: LocalBackend, scope: SeenFrom = None, after: Cursor = None, limit: int = 1000
) -> ConversationPage:
    """Get a page of conversations, beginning with the one that got a turn last."""
    return stored_conversations.page(local.storage, Viewer.parse(scope), after, limit)


@operation("POST", "/v1/conversations/scope", "recall", json=True)
def set_scope(
    local: LocalBackend, conversations: Selection, scope: str, replace: bool = False
) -> ConversationList:
    """Assign conversations, with their branches, to a scope: all of them, or none."""
    with (storage := local.storage).write():
        assigned = stored_conversations.set_scope(storage, conversations, scope, replace=replace)
        edge_sync.resolve_branches(storage)  # A `parent` may now be in its turn's scope.
    return ConversationList(conversations=assigned)


@operation("GET", "/v1/turns/tokens", "recall")
def tokens(local: LocalBackend, conversation: str, position: int, scope: Whose = None) -> Tokens:
    """Get a turn's token ids, and their text if the server has the tokenizer."""
    name = stored_conversations.stored_name(local.storage, conversation, Viewer.parse(scope))
    return browse.turn_tokens(local.storage, name, position)


@operation("DELETE", "/v1/conversations", "recall")
def forget(local: LocalBackend, conversation: str, scope: Whose = None) -> responses.Forgotten:
    """Drop a conversation's turns and turn edges. Its States stay."""
    return manual_edits.forget_conversation(local.storage, conversation, Viewer.parse(scope))


@operation("GET", "/v1/propositions", "recall")
def propositions(local: LocalBackend, conversation: str | None = None) -> responses.PropositionList:
    """List the stored propositions of one conversation, or of all."""
    from manifold.propositions import stored

    found = stored.list_propositions(local.storage, conversation)
    return responses.PropositionList(propositions=found)


@operation("POST", "/v1/propositions", "recall")
def import_propositions(local: LocalBackend, file: File) -> responses.Count:
    """Replace the propositions of the turns that a JSON Lines file names."""
    from manifold.propositions import stored

    return responses.Count(count=stored.import_propositions(local.storage, file))


@operation("POST", "/v1/propositions/extract", "recall")
def extract_again(local: LocalBackend, replace_imported: bool = False) -> responses.Count:
    """Extract every turn's propositions again. The reply counts the turns."""
    from manifold.propositions import stored

    count = stored.extract_again(local.storage, replace_imported=replace_imported)
    return responses.Count(count=count)


# Receipts, and exchanges from engines elsewhere


@operation("GET", "/v1/receipts", "receipts")
def list_receipts(
    local: LocalBackend, ref: str | None = None, limit: int = 1000
) -> responses.ReceiptList:
    """List the newest receipts, in order: all, or those of a source, a child or a receipt's id."""
    return responses.ReceiptList(receipts=receipts.find(local.storage, ref, limit))


@operation("POST", "/v1/receipts", "receipts", json=True)
def report_mount(local: LocalBackend, report: MountReport) -> Receipt:
    """Record a mount, marked as reported. An unverified one is stored, and answers 409."""
    receipt = receipts.store_reported(local.storage, report)
    require_verified([receipt])
    return receipt


@operation("POST", "/v1/exchanges", "receipts", json=True)
def record_exchanges(local: LocalBackend, what: Recording) -> Recorded:
    """Record requests and replies as turns, with their mounts, which are marked as reported."""
    return recording.record(local.storage, what, reported=True)


# Checkpoints. The engine that makes or reads one runs on the caller's side.


@operation("GET", "/v1/checkpoints", "checkpoints")
def list_checkpoints(
    local: LocalBackend, ref: str | None = None, name: str | None = None, scope: SeenFrom = None
) -> CheckpointList:
    """List checkpoints with their sizes, oldest first."""
    found = checkpoint_records.select(local.storage, ref, name, Viewer.parse(scope))
    return CheckpointList(checkpoints=found)


@operation("DELETE", "/v1/checkpoints", "checkpoints")
def remove_checkpoint(local: LocalBackend, ref: str, scope: SeenFrom = None) -> Checkpoint:
    """Remove a checkpoint. Those that extend it stay usable."""
    return checkpoint_records.remove(local.storage, ref, Viewer.parse(scope))


@operation("POST", "/v1/checkpoints/find", "checkpoints", json=True, read_only=True)
def find_checkpoint(local: LocalBackend, query: CheckpointQuery) -> Chain:
    """Find the checkpoint to start from, with the hashes of the files that it needs."""
    return checkpoint_records.find(local.storage, query)


@operation("POST", "/v1/checkpoints/parts", "checkpoints")
def upload_checkpoint_part(local: LocalBackend, file: File) -> StoredFile:
    """Upload a part of a new checkpoint's segment. It is kept for an hour."""
    return checkpoints.write(local.storage, file)


@operation("POST", "/v1/checkpoints", "checkpoints", json=True)
def store_checkpoint(local: LocalBackend, draft: CheckpointDraft) -> Checkpoint:
    """Store a checkpoint, whose parts have been uploaded."""
    return checkpoint_records.store(local.storage, draft)


@operation("GET", "/v1/resumed", "checkpoints")
def resumed(local: LocalBackend, ref: str, scope: SeenFrom = None) -> ResumeReceipt:
    """Get how a reply was given its history, and how many tokens the engine read."""
    return checkpoint_records.receipt(local.storage, ref, Viewer.parse(scope))


# Lineage


@operation("POST", "/v1/edges", "lineage", json=True)
def link(
    local: LocalBackend, edges: FailFastList[Link], allow_missing: bool = True
) -> responses.EdgeList:
    """Declare edges: all of them, or none.

    A parent given by its full id may arrive later, and `warnings` names each that has not. Without
    `allow_missing`, that answers 409 `no_ancestry`. A stored id with a typo always answers 404.
    """
    with local.storage.write():
        made = [links.link(local.storage, edge.parent, edge.child) for edge in edges]
        warnings = links.missing_parent_warnings(local.storage, ((e.parent, e.child) for e in made))
        if warnings and not allow_missing:
            raise NoAncestry(f"{warnings[0]} Nothing was linked; check the id.")
    return responses.EdgeList(edges=made, warnings=warnings)


@operation("DELETE", "/v1/edges", "lineage")
def unlink(local: LocalBackend, parent: str, child: str) -> State:
    """Cut the edges between two States. The reply is the child."""
    with local.storage.write():
        links.unlink(local.storage, parent, child)
        return refs.resolve(local.storage, child)


@operation("POST", "/v1/states/{ref}/root", "lineage")
def declare_root(local: LocalBackend, ref: str) -> State:
    """Record that a State has no parents."""
    with local.storage.write():
        links.declare_root(local.storage, ref)
        return refs.resolve(local.storage, ref)


@operation("GET", "/v1/states/{ref}/ancestors", "lineage")
def ancestors(local: LocalBackend, ref: str, kinds: EdgeKinds = None) -> Walk:
    """Walk up, nearest first. Answers 409 `no_ancestry` if the ancestry is unknown or broken."""
    from manifold.lineage import walks

    with local.storage.read():
        return walks.ancestors(local.storage, refs.resolve(local.storage, ref), kinds)


@operation("GET", "/v1/states/{ref}/descendants", "lineage")
def descendants(local: LocalBackend, ref: str, kinds: EdgeKinds = None) -> Walk:
    """Walk down, nearest first."""
    from manifold.lineage import walks

    with local.storage.read():
        return walks.descendants(local.storage, refs.resolve(local.storage, ref), kinds)


@operation("GET", "/v1/lineage/path", "lineage")
def path(local: LocalBackend, a: str, b: str) -> Walk:
    """Get the States from `a` to `b`, both included."""
    from manifold.lineage import walks

    storage = local.storage
    with storage.read():
        return walks.path(storage, refs.resolve(storage, a), refs.resolve(storage, b))


@operation("GET", "/v1/lineage/common-ancestors", "lineage")
def common_ancestors(local: LocalBackend, a: str, b: str) -> Walk:
    """Get the ancestors that two States share, nearest first."""
    from manifold.lineage import walks

    storage = local.storage
    with storage.read():
        return walks.common_ancestors(storage, refs.resolve(storage, a), refs.resolve(storage, b))


@operation("GET", "/v1/lineage", "lineage")
def graph(local: LocalBackend) -> responses.Graph:
    """Get every State and every edge."""
    with local.storage.read():
        rows = local.storage.edges.between_present_states()
        edges = [Edge(parent=row.parent, child=row.child, kind=row.kind) for row in rows]
        return responses.Graph(states=local.storage.states.all(), edges=edges)


# Models. Their names hold slashes, so they travel in the body or the query, never in the path.


@operation("GET", "/v1/models", "models")
def list_models(local: LocalBackend) -> responses.ModelList:
    """List every model, with its width, aliases and States per layer."""
    models = local.storage.models
    with local.storage.read():
        return responses.ModelList(models=[models.describe(row) for row in models.all()])


@operation("GET", "/v1/models/find", "models")
def get_model(local: LocalBackend, model: str) -> Model:
    """Get the model that a name, an alias or a path means."""
    with local.storage.read():
        return local.storage.models.describe(local.storage.models.get(model))


@operation("POST", "/v1/models", "models", json=True)
def declare_model(
    local: LocalBackend,
    name: str,
    width: int,
    blocks: int | None = None,
    architecture: str | None = None,
) -> Model:
    """Fix a model's width ahead, or record its blocks and architecture."""
    with local.storage.write():
        return local.storage.models.declare(name, width, blocks, architecture)


@operation("POST", "/v1/models/alias", "models", json=True)
def alias_model(local: LocalBackend, alias: str, model: str) -> Model:
    """Say that another string means this model."""
    with local.storage.write():
        return local.storage.models.alias(alias, model)


@operation("POST", "/v1/models/rename", "models", json=True)
def rename_model(local: LocalBackend, model: str, name: str) -> Model:
    """Give a model a new name."""
    with local.storage.write():
        return local.storage.models.rename(model, name)


@operation("DELETE", "/v1/models", "models")
def remove_model(local: LocalBackend, model: str) -> Model:
    """Remove a model and every State of it."""
    return manual_edits.remove_model(local.storage, model)


# The steps of a merge, which `manifold.merging` takes in turn. No route takes a source's address.


@operation("POST", "/v1/merge/plan", "merge", json=True, read_only=True)
def plan_merge(
    local: LocalBackend,
    selection: Selection | None = None,
    where: Where = None,
    ancestor_text: bool = False,
) -> MergePlan:
    """As a merge's source, list what a selection and its lineage consist of."""
    from manifold.merge import planning

    return planning.plan(local.storage, selection, where, ancestor_text=ancestor_text)


@operation("POST", "/v1/merge/read", "merge", json=True, read_only=True)
def read_bundle(local: LocalBackend, query: BundleQuery) -> Bundle:
    """As a merge's source, read a part of a plan."""
    from manifold.merge import reading

    return reading.read(local.storage, query)


@operation("POST", "/v1/merge/lacking", "merge", json=True, read_only=True)
def lacking_states(local: LocalBackend, ids: Batch) -> responses.IdList:
    """As a merge's destination, pick the States that were never here."""
    from manifold.merge import states

    return responses.IdList(ids=states.lacking(local.storage, ids))


@operation("POST", "/v1/merge/apply", "merge")
def apply_bundle(local: LocalBackend, bundle: File) -> Applied:
    """As a merge's destination, store what a bundle adds, in one commit."""
    from manifold.merge import applying

    return applying.apply(local.storage, bundle)


# Integrity. No operation pushes or pulls, since no route may take a bucket's URL.


@operation("POST", "/v1/verify", "integrity")
def verify(
    local: LocalBackend,
    repair: bool = False,
    accept: bool = False,
    backup: bool = False,
    progress: LocalOnly[Progress | None] = None,
) -> Verification:
    """Read everything, and name each damaged State, row or file. Damage too answers 200."""
    from manifold.health import verification

    return verification.verify(
        local.storage, repair=repair, accept=accept, backup=backup, progress=progress
    )


@operation("POST", "/v1/remove/until", "states", json=True)
def remove_until(
    local: LocalBackend,
    until: float | str,
    selection: Selection | None = None,
    where: Where = None,
    dry_run: bool = False,
) -> Removal:
    """Remove the unnamed States that were captured before a time, and give their disk back."""
    from manifold.health import retention

    return retention.remove_until(local.storage, until, selection, where, dry_run=dry_run)


@operation("POST", "/v1/states/{ref}/erase", "integrity")
def erase_state(local: LocalBackend, ref: str) -> Erasure:
    """Remove a State, and take its tensor and text off the disk for good."""
    from manifold.health import erasure

    return erasure.erase(local.storage, ref)


@operation("POST", "/v1/erase", "integrity", json=True)
def erase_many(
    local: LocalBackend, selection: Selection | None = None, where: Where = None
) -> Erasure:
    """Erase every State of a selection, all or none."""
    from manifold.health import erasure

    return erasure.erase_many(local.storage, selection, where)


@operation("POST", "/v1/conversations/erase", "integrity")
def erase_conversation(
    local: LocalBackend, conversation: str | None = None, scope: Whose = None, all: bool = False
) -> Erasure:
    """Take the words and States of a conversation, or of `all` of a scope's, off the disk."""
    from manifold.health import erasure

    if conversation is not None and not all:
        return erasure.erase_conversation(local.storage, conversation, Viewer.parse(scope))
    if conversation is None and scope and all:
        return erasure.erase_scope(local.storage, scope)
    raise InvalidInput("Name a conversation, or else give a scope that is not empty with `all`.")


@operation("POST", "/v1/prune", "integrity", json=True)
def prune(
    local: LocalBackend,
    keep: int,
    dry_run: bool = False,
    url: LocalOnly[str | None] = None,
    endpoint_url: LocalOnly[str | None] = None,
    progress: LocalOnly[Progress | None] = None,
) -> Pruning:
    """Push to the last backup, and shed all but its `keep` newest snapshots."""
    from manifold.backup.prune import prune

    return prune(local.storage, url, endpoint_url, keep, progress, dry_run=dry_run)


@operation("GET", "/v1/status", "integrity")
def get_status(local: LocalBackend) -> Status:
    """Say what is not yet backed up. On a replica, say which snapshot it serves."""
    return status(local.storage)


# Bounded views, for the explorer and for agents


@operation("GET", "/v1/names", "views")
def find_names(local: LocalBackend, text: str, limit: int = 20) -> responses.StateList:
    """List what the text may mean as a ref, and then the States whose names hold it."""
    return responses.StateList(states=browse.find_by_name(local.storage, text, limit))


@operation("GET", "/v1/excerpts", "views")
def excerpts(
    local: LocalBackend, state: Annotated[list[str], Field(description="A full id.")]
) -> responses.Excerpts:
    """Get each State's first labels, and the start of its text or else of its prompt."""
    return browse.excerpts(local.storage, state)


@operation("GET", "/v1/states/{ref}/labels", "views")
def shown_labels(local: LocalBackend, ref: str) -> responses.ShownLabels:
    """Get the text that the State was added with, and each label with the term that finds it."""
    return browse.shown_labels(local.storage, ref)


@operation("GET", "/v1/labels/suggestions", "views")
def suggest_filters(
    local: LocalBackend,
    text: Annotated[str, Field(description="An unfinished term, such as `la` or `label=p`.")] = "",
    model: str | None = None,
    layer: int | None = None,
    site: Site | None = None,
    where: Where = None,
) -> responses.FilterSuggestions:
    """List the keys of labels in use, or a key's commonest values among what `where` keeps."""
    from manifold.storage import label_suggestions

    with local.storage.read():
        spaces = browse.space_keys(local.storage, model, layer, site)
        return label_suggestions.suggest(local.storage, spaces, text, where)


@operation("GET", "/v1/states/{ref}/turns", "views")
def bound_turns(local: LocalBackend, ref: str) -> responses.BoundTurns:
    """Get the prompts and the reply that the State was captured on, with their propositions."""
    from manifold.propositions import stored

    return stored.turns_of_state(local.storage, ref)


@operation("GET", "/v1/scopes", "views")
def list_scopes(local: LocalBackend, limit: int = 100) -> responses.ScopeList:
    """List the scopes that have the most conversations."""
    return stored_conversations.largest_scopes(local.storage, limit)


@operation("GET", "/v1/conversations/view", "views")
def view_conversation(
    local: LocalBackend, conversation: str, scope: Whose = None, start: int = 1, limit: int = 50
) -> responses.ConversationView:
    """Get the turns from `start`, each with its States, branches, checkpoints and receipts."""
    from manifold.runs import conversation_view

    return conversation_view.read(local.storage, conversation, Viewer.parse(scope), start, limit)


@operation("GET", "/v1/runs", "views")
def state_run(local: LocalBackend, state: str) -> responses.StateRun:
    """Get the reply of the run that a State was captured in, and the mounts that it ran under."""
    storage = local.storage
    with storage.read():
        found = refs.resolve(storage, state)
        mounts = storage.receipts.for_request(found.request_id)
        turn = storage.turns.reply_of(found.id)
        how = storage.checkpoints.receipt(turn.key) if turn else None
        reply = recording.reply_of(storage, found)
        return responses.StateRun(reply=reply, receipts=mounts, resumed=how)


@operation("GET", "/v1/states/{ref}/norms", "views")
def row_norms(local: LocalBackend, ref: str) -> responses.Norms:
    """Get the length of each of the State's rows."""
    return browse.row_norms(local.storage, ref)


@operation("GET", "/v1/states/{ref}/background", "views")
def background(
    local: LocalBackend, ref: str, metric: SearchMetric = "cosine"
) -> responses.Histogram:
    """Get the scores between the States of its space in general."""
    return local.searcher.background(ref, metric)


@operation("GET", "/v1/states/{ref}/family", "views")
def nearest_relatives(local: LocalBackend, ref: str, limit: int = 60) -> responses.Family:
    """Get its nearest recorded ancestors and descendants, with the gaps, whatever its ancestry."""
    from manifold.lineage.family import family

    return family(local.storage, ref, limit)
