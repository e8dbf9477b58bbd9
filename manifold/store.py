"""The store that users call: every public call, declared and documented once.

A call checks its arguments and hands one of `manifold.operations` to the store's backend, which
runs it in this process or on a server.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from warnings import warn

from manifold import limits, operations, validation
from manifold.backend import Backend, LocalBackend
from manifold.codecs import label_tables
from manifold.engines.protocol import Engine, Prompt
from manifold.errors import InvalidInput, ManifoldError, TooLarge
from manifold.ingest import sources
from manifold.ingest.find import Progress
from manifold.ingest.sources import Paths
from manifold.runs import prompt_search, runner
from manifold.runs.checkpointing import CheckpointCalls
from manifold.runs.runner import Layers, Table
from manifold.schemas import recipes, tensors
from manifold.schemas.backup import Pruning, Status, Transfer, require_folder
from manifold.schemas.base import validated
from manifold.schemas.checkpoints import Checkpoint, ResumeReceipt, checkpoint_ref
from manifold.schemas.display import Listing, html_table
from manifold.schemas.erasure import Erasure
from manifold.schemas.exports import Exported
from manifold.schemas.filters import parse_filters
from manifold.schemas.health import Verification
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.schemas.lineage import Edge, Walk, edge_kinds, lineage_graph
from manifold.schemas.literals import (
    CapturePolicy,
    CaptureSpan,
    ConversationFilter,
    DeliveryMode,
    Dtype,
    EngineKind,
    ExportFormat,
    LayerNumbering,
    Metric,
    MountMode,
    Placement,
    PlanPositions,
    Policy,
    Reduction,
    RowMetric,
    Site,
)
from manifold.schemas.memories import Recalled
from manifold.schemas.merge import MergeReport
from manifold.schemas.metadata import labels_of
from manifold.schemas.mounts import MountReport, Mounts, Receipt
from manifold.schemas.recall import Kinds, Offer, RecallQuery, TextHit, TextQuery
from manifold.schemas.recipes import Derivation, Derived, Recipe
from manifold.schemas.responses import StatePage, all_pages
from manifold.schemas.retention import Removal
from manifold.schemas.runs import Run
from manifold.schemas.search import Comparison, Hits, Pair, PositionHits, SearchQuery
from manifold.schemas.states import Model, Ref, Refs, State, ref_list, ref_text, row_numbers
from manifold.schemas.turns import Conversation, StoredProposition, Tokens, Turn
from manifold.schemas.where import Where
from manifold.storage import Storage
from manifold.validation import TimeLike

if TYPE_CHECKING:
    import networkx as nx
    import pyarrow as pa

    from manifold.export.dataset import Dataset
    from manifold.export.reader import TrainingBatch


def open(path: str | os.PathLike[str], *, create: bool = True) -> "Store":
    """Open the store in a folder. It is also a context manager.

    A store of an older format is migrated in place, after which no older Manifold can open it. If a
    migration meets damage, repair the store with the older Manifold, or pull your backup.

    Args:
        path: The store's folder.
        create: Make a new store if there is none. If false, raise NotFound instead.

    Raises:
        InvalidInput: The path is a URL. `manifold.connect` reaches a server.
        Incompatible: A newer Manifold wrote the store, which is left untouched.
        Unavailable: The folder is read-only, or a migration found the disk full or the store
            open in an older Manifold.
        Damaged: The catalog is missing beside its tables, or a migration met damage.
    """
    require_folder(os.fspath(path))
    return Store(Storage(Path(path).expanduser().resolve(), create=create))


class BaseStore:
    """The calls that a local `Store` and a `RemoteStore` share.

    A *ref* is a State, or its name, id, id prefix or request id; `REF@31` picks a layer. A
    *selection* is any mix of refs and patterns such as `conversation/happy*@12`.

    Attributes:
        lineage: Declares and walks the edges between States.
        derive: Makes new States from stored ones.
        backend: Where the calls run. It is for Manifold's own use, and may change.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.lineage = Lineage(backend)
        self.derive = Derive(backend)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _repr_html_(self) -> str | None:
        try:
            models = self.models()
        except ManifoldError:
            return None
        rows = [
            {
                "model": model.name,
                "width": model.width,
                "layers": validation.format_ranges(each.layer for each in model.layers),
                "States": f"{model.states:,}",
            }
            for model in models
        ]
        return html_table(rows, repr(self)[1:-1]) if rows else None

    def close(self) -> None:
        """Release files, memory and connections. There is nothing to flush."""
        self.backend.close()

    # Adding States

    def ingest(
        self,
        paths: Paths,
        model: str | None = None,
        layer: int | None = None,
        *,
        as_model: str | None = None,
        conversation_prefix: str = "",
        scope: str | None = None,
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
        """Read activations, alias files and transcripts into the store.

        A file that is read again adds nothing. The options from `key` to `site` say what a file of
        plain arrays does not; if you give none, the file's refusal asks for those that it needs.

        If it is interrupted, the batches that were committed stay, and the same call adds the rest.
        A remote store uploads in parts of 32 MiB, so a dry run there does not see clashes between
        parts.

        In a file of arrays, Manifold understands the keys `attention_mask`, `token_ids`,
        `input_ids`, `last_hidden_state`, `layer`, `layers`, `model`, `model_name` and `model_id`.
        Without a mask, padding is taken for real rows. Up to 32 other arrays that have a value for
        each sample become labels, and a warning names what is left out. TransformerLens folds a
        model's weights, so give its caches a model name of their own.

        A deposit in a bucket is checked against the sha256 in its uploader's `_catalog`, and is
        read unchecked if that has no row for it. A conversation with no name or id is named by a
        hash of its turns, so once it has grown it is a new conversation.

        Args:
            paths: Files, folders and `s3://` URLs, in any mix.
            model: The model, for files that name none.
            layer: The layer, for files that name none.
            as_model: The model, in place of the one that the files name.
            conversation_prefix: Text to put before each conversation's name.
            scope: The scope of the transcripts' conversations.
            restore: Bring back removed States, cut edges and old names, and even erased words.
            dry_run: Report what would happen, and store nothing.
            key: Which arrays to take. Nested keys join with `/`, and `*` is any text.
            axes: Each axis as `sample`, `layer` or `position`, and then `width`.
            layers: The layers along the layer axis, such as `"0-3,15"`.
            numbering: Whose layer numbers they are, such as `hf` or `vllm`.
            blocks: How many blocks the model has, unless that is declared.
            policy: How to reduce the positions, or how they were reduced. The default keeps a
                trace. A `mean` includes attention sinks, so keep the trace if you mean to search.
            mask: The key of the padding mask, or `"none"`.
            site: `final_norm`, if the array was taken after the final norm.
            endpoint_url: The S3 endpoint, for R2 and its like.
            ray: The address of a Ray cluster to spread the work over. Needs a local store, whose
                folder and inputs every node has at the same paths. The cluster holds all tensors
                until one commit, which other writers wait for, so split a large job by prefix.
            progress: Called with the number of files done, and their total.

        Returns:
            What was added and skipped. A bad file goes into `failed`, and the rest go on.
        """
        options = validated(
            IngestOptions,
            model=model,
            layer=layer,
            as_model=as_model,
            conversation_prefix=conversation_prefix,
            scope=scope,
            restore=restore,
            dry_run=dry_run,
            key=key,
            axes=axes,
            layers=layers,
            numbering=numbering,
            blocks=blocks,
            policy=policy,
            mask=mask,
            site=site,
        )
        return self.backend.ingest(paths, options, endpoint_url, ray, progress)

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
        text: str | None = None,
        metadata: Mapping[str, object] | None = None,
    ) -> State:
        """Store one tensor as a State, bit for bit.

        Args:
            tensor: A numpy or torch tensor, `[width]` or `[rows, width]`. More than one row makes
                a trace.
            model: The model that it came from. A model's first State fixes its width.
            layer: The block whose output it is, counted from 0. The embedding is -1.
            name: A name for the State.
            parents: The refs of the States that it came from. One given by its full id may arrive
                later, which a warning says.
            policy: How its rows were picked from the positions, such as `last` or `mean`.
            origin: Where it came from. Each call makes a new State, unless it repeats an earlier
                call's tensor and origin.
            site: `final_norm`, if it was taken after the final norm.
            session: A label that searches can filter on.
            text: The text that it stands for, which `search_text` finds and recall does not.
            metadata: Its labels, each of them text, a number or a boolean.

        Raises:
            Incompatible: The width is not the model's.
            Conflict: The name belongs to another State, or the call repeats an earlier one's
                tensor and origin with another text or another value of a label.
        """
        space = model, validation.layer_number(layer)
        added = self.backend.call(
            operations.add_tensor,
            tensor,
            *space,
            policy=policy,
            origin=origin,
            site=site,
            session=session,
            name=name,
            parents=ref_list(parents),
            labels=[labels_of(text, metadata)],
        )
        for warning in added.warnings:
            warn(warning, stacklevel=2)
        return added.state()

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
        texts: Iterable[str | None] | None = None,
        metadata: Table | None = None,
    ) -> list[str]:
        """Store a State for each row of a matrix: all of them, or none.

        Args:
            matrix: A numpy or torch tensor, `[states, width]`.
            model: The model that the rows came from.
            layer: The block whose output they are, counted from 0. The embedding is -1.
            policy: How each row was picked from its positions, such as `last` or `mean`.
            origin: Where they came from. Repeating a matrix with the same origin adds nothing.
            site: `final_norm`, if they were taken after the final norm.
            session: A label that searches can filter on.
            texts: The text of each row, which `search_text` finds.
            metadata: The labels of each row: a list of dicts, a dict of columns, a data frame or
                Arrow data.

        Returns:
            The States' ids, in the order of the rows.

        Raises:
            Conflict: The call repeats an earlier one's rows and origin with another text or
                another value of a label.
        """
        layer = validation.layer_number(layer)
        labels = label_tables.for_rows(texts, metadata)
        return self.backend.call(
            operations.add_rows, matrix, model, layer, policy, origin, site, session, labels=labels
        ).ids

    # Looking up, naming and removing States

    def get(self, ref: Ref, *, scope: str | None = None) -> State:
        """Look up one State.

        Args:
            ref: A name, an id, an id's first 8 digits or more, or a request id. `REF@31` means the
                State of the same request at layer 31.
            scope: Find only what this scope may use, or with `""` a caller that has none.

        Raises:
            NotFound: No State fits. Its `candidates` are what you may have meant.
            Conflict: Several States fit.
        """
        return self.backend.call(operations.get_state, ref_text(ref), scope)

    def states(
        self,
        model: str | None = None,
        named_only: bool = False,
        *,
        layer: int | None = None,
        site: Site | None = None,
        where: Where = None,
    ) -> list[State]:
        """List every State that fits, in order of arrival.

        Args:
            model: Only this model's States.
            named_only: Only States that have a name.
            layer: Only this layer.
            site: Only this site.
            where: Only States whose metadata fits, as for `search`.
        """
        page = partial(self.page, model, named_only, layer=layer, site=site, where=where)
        return Listing(all_pages(lambda after: page(after=after, limit=limits.PAGE)))

    def page(
        self,
        model: str | None = None,
        named_only: bool = False,
        *,
        layer: int | None = None,
        site: Site | None = None,
        where: Where = None,
        after: str | None = None,
        limit: int = 1000,
        newest_first: bool = False,
    ) -> StatePage:
        """List States a page at a time, in order of arrival.

        Args:
            model: Only this model's States.
            named_only: Only States that have a name.
            layer: Only this layer.
            site: Only this site.
            where: Only States whose metadata fits, as for `search`.
            after: The `next` of the page before.
            limit: The most States on a page.
            newest_first: Start with the last to arrive. Give the same for every page.
        """
        return self.backend.call(
            operations.list_states,
            model,
            layer,
            site,
            named_only,
            after,
            limit,
            where,
            newest_first,
        )

    def select(
        self, selection: Refs | None = None, *, where: Where = None, scope: str | None = None
    ) -> list[State]:
        """List the States that a selection means, each once.

        A pattern leaves out what experiments made, unless it names one experiment, session or
        conversation. It matches a memory trace only by a name, a layer, a policy or a label.
        `source/pos/acts.npy` tells files of arrays apart by up to two of their folders.

        Args:
            selection: Refs, and patterns that start with `name/`, `conversation/`, `source/`,
                `metadata/`, `session/`, `model/` or `experiment/`. `*` is any text, and `@12` keeps
                to a layer.
            where: Only those whose metadata fits, as for `search`. It needs no selection.
            scope: For `conversation/` patterns alone: whose they mean, with `""` for no scope.

        Raises:
            NotFound: A ref or a pattern fits nothing, or `where` leaves nothing.
        """
        call, terms, size = self.backend.call, _terms(selection), limits.SELECTED
        if terms is None or len(terms) <= size or where or scope is not None:
            try:
                return Listing(call(operations.select, terms, scope, where).states)
            except TooLarge:
                if scope is not None:
                    raise
            terms = call(operations.select_ids, terms, where).ids
        parts = (call(operations.select, terms[n : n + size]) for n in range(0, len(terms), size))
        return Listing({state.id: state for part in parts for state in part.states}.values())

    def name(self, ref: Ref, name: str | None) -> State:
        """Name or rename a State, and return it.

        Args:
            ref: The State.
            name: Its new name, or None to take its name away. A name needs a letter or a digit,
                has no `/` or `@`, and does not look like an id. A minus sign counts in matching,
                so `alpha -0.5` and `alpha 0.5` are two names.

        Raises:
            Conflict: The name belongs to another State.
        """
        return self.backend.call(operations.name_state, ref_text(ref), name)

    def annotate(
        self,
        selection: Refs | None,
        metadata: Mapping[str, object] | Iterable[Mapping[str, object]] | Table,
        *,
        where: Where = None,
    ) -> int:
        """Set or remove labels of many States, all or none. No id changes.

        Args:
            selection: Refs and patterns, as for `select`.
            metadata: The labels to set. None removes one, and the others stay as they are. An array
                or a series in it has a value for each State, in the order of the selection. So has
                a data frame, or a list of dicts, in its place.
            where: Only those whose metadata fits, as for `search`. The selection may then be None.

        Returns:
            How many States changed.

        Raises:
            InvalidInput: A key is one that Manifold writes itself, such as `recipe`, or an array
                has another length than the selection.
        """
        call, terms = self.backend.call, _terms(selection)
        changes = label_tables.to_annotate(
            metadata, lambda: len(call(operations.select_ids, terms, where).ids)
        )
        return call(operations.annotate, changes, terms, where).count

    def remove(self, ref: Ref) -> State:
        """Remove a State, and return it as it was.

        Its children become `broken`, and ingest does not bring it back. Its bytes stay on the disk
        until you `erase` it.

        Args:
            ref: The State.
        """
        return self.backend.call(operations.remove_state, ref_text(ref))

    def remove_many(
        self, selection: Refs | None = None, *, where: Where = None, scope: str | None = None
    ) -> list[State]:
        """Remove many States, all or none, and return them as they were.

        Args:
            selection: Refs and patterns, as for `select`.
            where: Only those whose metadata fits, as for `search`. It needs no selection.
            scope: Whose conversations the patterns mean, as for `select`.

        Raises:
            Conflict: `conversation/NAME` fits several scopes, and no `scope` chooses.
        """
        return self.backend.call(operations.remove_many, _terms(selection), scope, where).states

    def remove_until(
        self,
        until: TimeLike,
        selection: Refs | None = None,
        *,
        where: Where = None,
        dry_run: bool = False,
    ) -> Removal:
        """Remove the States that were captured before a time, and give their disk back.

        Named States and those of experiments are spared, and conversations keep their text. What
        descends from a removed State becomes `broken`.

        Writers wait while the tables and the catalog are rewritten, which needs free disk for a
        copy of them. If it is interrupted, call it again. A backup keeps the States until you
        `prune` it.

        Args:
            until: A datetime, ISO 8601 text (UTC if it has no zone) or Unix seconds.
            selection: Only among these refs and patterns.
            where: Only those whose metadata fits, as for `search`.
            dry_run: Only say what would go.
        """
        seconds = validation.unix_seconds(until, "until")
        return self.backend.call(
            operations.remove_until, seconds, _terms(selection), where, dry_run
        )

    def erase(self, ref: Ref) -> Erasure:
        """Remove a State, and take its tensor and its turns' text off the disk for good.

        Whatever else spells out those turns goes too: the prompt tokens of later exchanges, and
        the traces and checkpoints that read them. A backup keeps its copy until you `prune` it.

        The State's reply and the prompts that led to it are erased. Its request's other States lose
        their text labels, and stay unless they are traces. If it is interrupted, call it again with
        the State's id.

        A client that sends the erased history again has those messages left out of the store. But
        these are stored, since anyone might say them:

        - what a user says anew, even in the same words. That includes a chat's first message, if a
          client regenerates the first reply and names no conversation;
        - a system prompt or other text that another conversation also holds;
        - a message of under 32 bytes that comes without the erased turns around it;
        - a prompt with no earlier reply in it that you give to `capture` or `generate`.

        Args:
            ref: The State, which may have been removed already. Or a turn such as `chat#3`, which
                goes with the rest of its exchange and all of that exchange's States.

        Returns:
            What was erased. `remains` lists whatever still holds the same bytes.

        Raises:
            NotFound: The store has never held such a State, and has no such turn.
            Conflict: Several scopes have a conversation of the turn's name.
        """
        return self.backend.call(operations.erase_state, ref_text(ref))

    def erase_many(self, selection: Refs | None = None, *, where: Where = None) -> Erasure:
        """Erase many States, all or none, each as `erase` would.

        Use it to erase a row of a table at all its layers.

        Args:
            selection: Refs and patterns, as for `select`.
            where: Only those whose metadata fits, as for `search`. It needs no selection.

        Returns:
            What was erased. `remains` lists whatever still holds the same bytes.

        Raises:
            NotFound: A ref or a pattern fits nothing, or `where` leaves nothing.
        """
        return self.backend.call(operations.erase_many, _terms(selection), where)

    def erase_conversation(
        self, conversation: str | None = None, *, scope: str | None = None, all: bool = False
    ) -> Erasure:
        """Erase every turn of a conversation and every State that was captured on it, as `erase`.

        A branch such as `chat~2` is a conversation of its own. It loses only the tokens and traces
        of the history that it shares, and `notes` names it so that you can erase it too. The
        branches of a ChatGPT export go with their conversation.

        Args:
            conversation: The conversation's name. It need have no States, and it may have been
                forgotten already.
            scope: Whose it is, with `""` for no scope. Then its client's name for it will do.
            all: Erase every conversation of `scope`, in place of one by its name.

        Returns:
            What was erased. `remains` lists whatever still holds the same bytes.

        Raises:
            NotFound: The store has never held such a conversation.
            Conflict: Several scopes have a conversation of that name, and no `scope` chooses.
        """
        return self.backend.call(operations.erase_conversation, conversation, scope, all)

    # Search by vector

    def neighbors(
        self,
        ref: Ref,
        k: int = 10,
        metric: Metric = "cosine",
        named_only: bool = False,
        *,
        conversation: ConversationFilter | None = None,
        approximate: bool = False,
        where: Where = None,
        policy: Policy | None = None,
        session: str | None = None,
        since: TimeLike | None = None,
        until: TimeLike | None = None,
        experiments: bool = False,
    ) -> Hits:
        """Find the States nearest to a stored one, in its own space, exactly.

        A trace counts as the mean of its rows, without its attention sinks. Filters apply before
        the cut at `k`.

        Args:
            ref: The State. It is never among the hits.
            k: How many hits to return.
            metric: `cosine`, `dot`, or `standardized`: the cosine after z-scoring each dimension.
            named_only: Only States that have a name.
            conversation: Only the State's own conversation (`same`), or all the rest (`other`).
            approximate: Use LanceDB's index, which needs no cache and may miss a nearer State.
            where: Only States whose metadata fits, as for `search`.
            policy: Only this token policy.
            session: Only this session label.
            since: Only States captured at or after this time: a datetime, ISO 8601 text or Unix
                seconds, in UTC unless it has a zone.
            until: Only States captured before this time.
            experiments: Also search the States that experiments made.

        Returns:
            A list of hits, best first. Its `pool` counts the States that the filters left.
        """
        options = _search_options(
            k,
            metric,
            named_only,
            where,
            experiments,
            policy=policy,
            session=session,
            since=since,
            until=until,
        )
        return self.backend.call(
            operations.neighbors,
            ref_text(ref),
            conversation=conversation,
            approximate=approximate,
            **options,
        ).hits()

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
        where: Where = None,
        policy: Policy | None = None,
        session: str | None = None,
        since: TimeLike | None = None,
        until: TimeLike | None = None,
        experiments: bool = False,
    ) -> Hits:
        """Find the States nearest to a vector, exactly. Filters apply before the cut at `k`.

        Ties go to the lower id. An `approximate` search ranks by cosine only, and its scores are
        still exact. The first one builds its index, while writers wait.

        Args:
            vector: A numpy or torch tensor, or a list of numbers, as wide as the model.
            model: The model whose States to search.
            layer: The layer to search.
            k: How many hits to return.
            metric: `cosine`, `dot`, or `standardized`: the cosine after z-scoring each dimension.
            named_only: Only States that have a name.
            site: `final_norm` to search what was taken after the final norm.
            approximate: Use LanceDB's index, which needs no cache and may miss a nearer State.
            where: Only States whose metadata fits. Each key takes a value, a list of values, or a
                range of `gt`, `gte`, `lt` and `lte`: `{"label": "pos", "score": {"gte": 0.5}}`.
            policy: Only this token policy.
            session: Only this session label.
            since: Only States captured at or after this time: a datetime, ISO 8601 text or Unix
                seconds, in UTC unless it has a zone.
            until: Only States captured before this time.
            experiments: Also search the States that experiments made.

        Returns:
            A list of hits, best first. Its `pool` counts the States that the filters left.

        Raises:
            NotFound: The model's States are all at other layers, which the message lists. Or none
                has a key of `where`, and the `candidates` are what you may have meant.
            InvalidInput: A value in `where` is of a type that its key never has.
        """
        options = _search_options(
            k,
            metric,
            named_only,
            where,
            experiments,
            policy=policy,
            session=session,
            since=since,
            until=until,
        )
        query = tensors.as_query(vector)
        return self.backend.call(
            operations.search, query, model, layer, site, approximate=approximate, **options
        ).hits()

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
        where: Where = None,
        policy: Policy | None = None,
        session: str | None = None,
        since: TimeLike | None = None,
        until: TimeLike | None = None,
        experiments: bool = False,
    ) -> list[Hits]:
        """Run `search` for each of many vectors, all on the same moment of the store.

        Args:
            vectors: A matrix with a query in each row.
            model: The model whose States to search.
            layer: The layer to search.
            k: How many hits to return for each query.
            metric: `cosine`, `dot`, or `standardized`: the cosine after z-scoring each dimension.
            named_only: Only States that have a name.
            site: `final_norm` to search what was taken after the final norm.
            approximate: Use LanceDB's index, which needs no cache and may miss a nearer State.
            where: Only States whose metadata fits, as for `search`.
            policy: Only this token policy.
            session: Only this session label.
            since: Only States captured at or after this time.
            until: Only States captured before this time.
            experiments: Also search the States that experiments made.

        Returns:
            Each query's hits, in the order of the rows.

        Raises:
            NotFound: The model's States are all at other layers, which the message lists.
        """
        options = _search_options(
            k,
            metric,
            named_only,
            where,
            experiments,
            policy=policy,
            session=session,
            since=since,
            until=until,
        )
        found = self.backend.call(
            operations.search_many, vectors, model, layer, site, approximate=approximate, **options
        )
        return [each.hits() for each in found.results]

    def search_prompt(
        self,
        engine: Engine,
        prompt: Prompt,
        layer: int | None = None,
        k: int = 10,
        metric: Metric = "cosine",
        named_only: bool = False,
        *,
        chat: bool | None = None,
        approximate: bool = False,
        where: Where = None,
        policy: Policy | None = None,
        session: str | None = None,
        since: TimeLike | None = None,
        until: TimeLike | None = None,
        experiments: bool = False,
    ) -> Hits:
        """Have an engine read a prompt, and find the States nearest to it. Nothing is stored.

        The prompt is captured as the States to be searched were: with their policy, and through
        the chat template if they went through it. Where they show neither, as with States from
        `add`, it is raw text and its last token is taken.

        Args:
            engine: A `TorchEngine` or a `VllmEngine`. Its model's States are searched.
            prompt: Text, or a list of chat messages.
            layer: The layer to search. It may be left out if the model has only one.
            k: How many hits to return.
            metric: `cosine`, `dot`, or `standardized`: the cosine after z-scoring each dimension.
            named_only: Only States that have a name.
            chat: Whether to read text as a user's message. The default is as they were read.
            approximate: Use LanceDB's index, which needs no cache and may miss a nearer State.
            where: Only States whose metadata fits, as for `search`.
            policy: Only this token policy, which the prompt then gets too.
            session: Only this session label.
            since: Only States captured at or after this time.
            until: Only States captured before this time.
            experiments: Also search the States that experiments made.

        Returns:
            A list of hits, best first. Its `pool` counts the States that the filters left.

        Raises:
            InvalidInput: Those States were captured in several ways, and no option chooses.
            NotFound: The store has no States of the engine's model at that layer.
        """
        options = _search_options(
            k,
            metric,
            named_only,
            where,
            experiments,
            policy=policy,
            session=session,
            since=since,
            until=until,
        )
        pool = {name: value for name, value in options.items() if name not in ("k", "metric")}
        model = runner.describe(engine).model
        stored = self.backend.call(operations.capture_settings, model, layer, **pool)
        query = tensors.as_query(prompt_search.query_vector(engine, prompt, stored, chat))
        return self.backend.call(
            operations.search, query, stored.model, stored.layer, approximate=approximate, **options
        ).hits()

    def search_positions(
        self,
        ref: Ref,
        row: int = -1,
        k: int = 10,
        metric: RowMetric = "cosine",
        *,
        include_sinks: bool = False,
        where: Where = None,
        experiments: bool = False,
    ) -> PositionHits:
        """Find the rows, in all the traces of a space, that are nearest to one row of a State.

        It is exact, and leaves out the queried row but not the rest of its trace. The first call
        copies a large space's traces into `cache/`, which takes as much disk again. If the disk
        lacks the room, each call reads them from their own files.

        Args:
            ref: The State.
            row: Which of its rows to compare; -1 is the last.
            k: How many hits to return.
            metric: `cosine` or `dot`.
            include_sinks: Also rank the attention sinks, which are much the same in every trace.
            where: Only traces whose metadata fits, as for `search`.
            experiments: Also search the States that experiments made.

        Returns:
            The `hits`, best first. A hit's `token_index` counts from the prompt's first token.

        Raises:
            NotFound: The model's traces are all at other layers, which the message lists.
        """
        return self.backend.call(
            operations.search_positions,
            ref_text(ref),
            row,
            k,
            metric,
            bool(include_sinks),
            where,
            bool(experiments),
        )

    def mutual_neighbors(
        self,
        model: str | None = None,
        layer: int | None = None,
        k: int = 1,
        metric: Metric = "cosine",
        named_only: bool = False,
        *,
        site: Site = "residual",
        where: Where = None,
        policy: Policy | None = None,
        session: str | None = None,
        since: TimeLike | None = None,
        until: TimeLike | None = None,
        experiments: bool = False,
    ) -> list[Pair]:
        """Find the pairs in which each State is among the other's `k` nearest, best first.

        Args:
            model: The model. It may be left out if the store has only one.
            layer: The layer. It may be left out if the model has only one.
            k: How near each must be to the other.
            metric: `cosine`, `dot`, or `standardized`: the cosine after z-scoring each dimension.
            named_only: Only States that have a name.
            site: `final_norm` to search what was taken after the final norm.
            where: Only States whose metadata fits, as for `search`.
            policy: Only this token policy.
            session: Only this session label.
            since: Only States captured at or after this time.
            until: Only States captured before this time.
            experiments: Also search the States that experiments made.
        """
        options = _search_options(
            k,
            metric,
            named_only,
            where,
            experiments,
            policy=policy,
            session=session,
            since=since,
            until=until,
        )
        return self.backend.call(operations.mutual_neighbors, model, layer, site, **options).pairs

    def compare(self, a: Ref, b: Ref) -> Comparison:
        """Score two States under every metric.

        Args:
            a: One State.
            b: Another, of the same space.

        Raises:
            Incompatible: They are of different spaces.
        """
        return self.backend.call(operations.compare, ref_text(a), ref_text(b))

    # Text: recall, turns and propositions

    def search_text(
        self,
        text: str,
        k: int = 10,
        *,
        kind: Kinds = None,
        speaker: str | None = None,
        conversation: str | None = None,
        within: Ref | None = None,
        scope: str | None = None,
        semantic: bool = False,
        where: Where = None,
        experiments: bool = False,
    ) -> list[TextHit]:
        """Find the turns that best match some words, each with its propositions and States.

        The texts that States were added with are found too, by their words.

        Case, width and accents do not matter, and stems and function words are English. A term such
        as `C++`, `.NET` or `!=` keeps its symbols, while `weights` also finds `load_weights`.
        Scripts without spaces match by pairs of characters. A function word selects nothing unless
        it is used as a name, or the query has no other words.

        The ranking is BM25F, in which the turns around a turn count as weaker fields. So a hit may
        hold none of the words, and its `direct` is then false.

        Args:
            text: Plain words. Nothing in them is syntax.
            k: How many turns to return.
            kind: Match only inside propositions of this kind, or of these kinds.
            speaker: Only this speaker's turns.
            conversation: Only this conversation's turns.
            within: Only the turns of this State and its recorded ancestors.
            scope: Only this scope's turns, or for "" the unscoped ones. By default, every scope's.
            semantic: Also match by meaning. Needs the `embed` extra. The first such query downloads
                all-MiniLM-L6-v2 (90 MB), and embeds every turn into the cache.
            where: Only the text of States whose metadata fits, as for `search`.
            experiments: Also search the turns that experiments made.

        Raises:
            NoAncestry: The ancestry of `within` is unknown or broken.
        """
        filters = {"kind": kind, "speaker": speaker, "conversation": conversation, "within": within}
        query = validated(
            TextQuery,
            text=text,
            k=k,
            scope=scope,
            semantic=semantic,
            where=where,
            experiments=experiments,
            **filters,
        )
        return self.backend.call(operations.search_text, query).hits

    def recall(
        self,
        text: str | None = None,
        model: str | None = None,
        *,
        within: Ref | None = None,
        k: int = 5,
        scope: str | None = None,
        stateless: bool | None = None,
        ref: Ref | None = None,
        vector: object = None,
        layer: int | None = None,
        width: int | None = None,
        kind: Kinds = None,
        speaker: str | None = None,
        conversation: str | None = None,
        where: Where = None,
        semantic: bool = False,
        attend: bool = False,
        engine_kind: EngineKind = "vllm",
        max_rows: int | None = None,
        mode: MountMode | None = None,
        positions: PlanPositions | None = None,
        alpha: float | None = None,
        allow_incomplete: bool = False,
    ) -> list[Offer]:
        """Find States that an engine could mount, each with its evidence and a mount plan.

        Ask by `text`, by `ref` or `vector`, or by text and one of those two. Text is offered the
        sentences that answer it, or nothing. A statement that a later one replaced ranks below
        it, and its evidence has `superseded_by`.

        Quoted, pasted and past things rank below any statement, and a model's guess about the user
        is not offered. In a language other than English, half of a question's words must match, and
        nothing is superseded. For open questions, `search_text` finds more. Text together with a
        vector is ranked by reciprocal rank fusion, so a State may be offered for its vector alone.

        Args:
            text: A question, a request or some keywords.
            model: The caller's model. It may be left out where only one can be meant.
            within: Keep to this State and its recorded ancestors.
            k: How many offers to return.
            scope: The caller's scope. Without one, only what has no scope is seen.
            stateless: Also offer turns that have no State, with `state` None. By default, those
                that `remember` stored are offered, and with a `scope` all are.
            ref: Ask for States near this one, by cosine. It is not offered itself.
            vector: Ask for States near this vector, by cosine.
            layer: The layer that the caller mounts at. By default, text gets each turn's deepest
                State, or for the `torch` engine its shallowest trace.
            width: The caller's width, to be checked against the model's.
            kind: Match only inside propositions of this kind, or of these kinds.
            speaker: Match only this speaker's turns. System prompts and reasoning are offered only
                if this names them.
            conversation: Match only this conversation's turns.
            where: Only States whose metadata fits, as for `search`.
            semantic: Also match by meaning. Needs the `embed` extra. An entailment model (330 MB,
                downloaded when first needed) then looks for updates in other words. It can be
                wrong, so the older fact stays second and is not marked as superseded.
            attend: Rank by concept attention, which favours near ancestors. Needs `text` and
                `within`. It takes no `ref`, `vector` or `semantic`. A weight is a rank, and not a
                probability.
            engine_kind: What will mount the plans. Only `torch` can mount a prefix.
            max_rows: Plan one prefix of the matching sentences, of at most so many rows. Mount the
                offers together and in order, and keep the budget tight, since a rival fact that
                fits is mounted too. A trace counts whole unless its tokenizer is in the Hugging
                Face cache where the store runs.
            mode: The plans' mode. The default is `add`, and for a prefix `replace`.
            positions: The plans' positions. The default is `first`, and for a trace on the `torch`
                engine `prefix`.
            alpha: The plans' scale. The default is 0.5 to add, and 1 to replace.
            allow_incomplete: Plan mounts even for States whose ancestry is not fully recorded.

        Returns:
            The offers, best first. One that has no `mount` plan has the `reason`.

        Raises:
            Incompatible: The model, the layer or the width does not fit the store's States.
            NoAncestry: The ancestry of `within` is unknown or broken.
        """
        query = validated(
            RecallQuery,
            text=text,
            model=model,
            within=within,
            k=k,
            scope=scope,
            stateless=stateless,
            ref=ref,
            vector=vector,
            layer=layer,
            width=width,
            kind=kind,
            speaker=speaker,
            conversation=conversation,
            where=where,
            semantic=semantic,
            attend=attend,
            engine_kind=engine_kind,
            max_rows=max_rows,
            mode=mode,
            positions=positions,
            alpha=alpha,
            allow_incomplete=allow_incomplete,
        )
        return self.backend.call(operations.recall, query).offers

    def remember(self, text: str, *, scope: str | None = None) -> Turn:
        """Store a statement for recall to find, as a user's turn in a conversation of its own.

        Args:
            text: The statement.
            scope: Whose it is.

        Returns:
            The turn. Erase its `conversation` to take the statement back.
        """
        return self.backend.call(operations.remember, text, scope)

    def conversations(
        self, scope: str | None = None, *, limit: int | None = None
    ) -> list[Conversation]:
        """List conversations, beginning with the one that got a turn last.

        Args:
            scope: Only this scope's, or with `""` only those that have none.
            limit: The most to return, up to 10,000. The default is all.
        """
        size = limits.PAGE if limit is None else limit
        page = self.backend.call(operations.list_conversations, scope, None, size)
        found = list(page.conversations)
        while page.next and limit is None:
            page = self.backend.call(operations.list_conversations, scope, page.next, size)
            found += page.conversations
        return found

    def set_scope(
        self, conversations: str | Iterable[str], scope: str, *, replace: bool = False
    ) -> list[Conversation]:
        """Assign conversations to a scope: all of them, or none.

        A State belongs to its conversation's scope, and so does one that is derived only from that
        scope's States. One that mixes a user's words with others' is open to no caller. A State of
        no conversation and no scope, such as a steering vector from `add`, is open to callers
        without a scope, and to every caller once it has a name.

        Args:
            conversations: Their names. Each takes along its branches, and what it branched from.
            scope: Whose they are.
            replace: Also move those that have another scope.

        Returns:
            Those conversations with their branches, newest first.

        Raises:
            NotFound: There is no such conversation.
            Conflict: One has another scope, or the scope would have two States of one name.
        """
        names = [conversations] if isinstance(conversations, str) else list(conversations)
        return self.backend.call(operations.set_scope, names, scope, replace).conversations

    def history(self, ref: Ref | Checkpoint, *, scope: str | None = None) -> list[dict[str, Any]]:
        """Get the chat messages that led to a State, and its reply, across branches.

        Args:
            ref: A State, a reply's id, a transcript's id for a turn, a turn such as `chat#4`, or a
                checkpoint.
            scope: Find only this scope's, or with `""` only what has no scope.

        Returns:
            OpenAI chat messages, with tool calls and results, and without reasoning.

        Raises:
            NotFound: Nothing fits the ref.
            NoAncestry: The State has no conversation, an edge on the way was cut, or something
                earlier is missing or erased.
        """
        return self.backend.call(operations.get_history, checkpoint_ref(ref), scope).messages

    def turns(self, conversation: str, *, scope: str | None = None) -> list[Turn]:
        """List a conversation's turns, in order.

        Each scope has its own names. If two scopes both call a conversation `chat`, the second is
        stored as `chat@SCOPE`.

        Args:
            conversation: The conversation's name.
            scope: Whose it is, with `""` for no scope. Then its client's name for it will do.
        """
        return self.backend.call(operations.turns, conversation, scope).turns

    def tokens(self, conversation: str, position: int, *, scope: str | None = None) -> Tokens:
        """Get a turn's token ids, and their text if the tokenizer is in the Hugging Face cache.

        Args:
            conversation: The conversation's name.
            position: The turn's `position` in it.
            scope: Whose it is, with `""` for no scope. Then its client's name for it will do.
        """
        return self.backend.call(operations.tokens, conversation, position, scope)

    def forget(self, conversation: str, *, scope: str | None = None) -> int:
        """Drop a conversation's turns and turn edges, so that a corrected transcript can be read.

        This is not an erasure. `erase_conversation` takes the words off the disk, also afterwards.

        Args:
            conversation: The conversation's name. Its States stay, and checkpoints that read it go.
            scope: Whose it is, with `""` for no scope. Then its client's name for it will do.

        Returns:
            How many turns were dropped.

        Raises:
            Conflict: Several scopes have a conversation of that name, and no `scope` chooses.
        """
        return self.backend.call(operations.forget, conversation, scope).count

    def propositions(self, conversation: str | None = None) -> list[StoredProposition]:
        """List the stored propositions.

        Args:
            conversation: Only this conversation's.
        """
        return self.backend.call(operations.propositions, conversation).propositions

    def import_propositions(self, file: str | os.PathLike[str] | bytes) -> int:
        """Replace the propositions of some turns with your own.

        Each line needs `conversation`, `position`, `kind` and the verbatim `text`, and may have the
        other fields of a `Proposition`. Each turn that the file names loses its own propositions,
        and later extraction leaves it alone. A bad line refuses the whole file.

        Args:
            file: A JSON Lines file, or its bytes, as `manifold propositions export` writes it.

        Returns:
            How many propositions were imported.
        """
        data = sources.read_bytes(file, any_size=True)
        return self.backend.call(operations.import_propositions, data).count

    def extract_again(self, *, replace_imported: bool = False) -> int:
        """Extract every turn's propositions again. A new extractor does this by itself.

        Args:
            replace_imported: Also replace the propositions that you imported.

        Returns:
            How many turns were read.
        """
        return self.backend.call(operations.extract_again, replace_imported).count

    # Running an engine

    def capture(
        self,
        engine: Engine,
        prompts: str | Iterable[Prompt] | Table,
        layers: Layers = None,
        policy: CapturePolicy = "last",
        *,
        chat: bool = False,
        text_column: str | None = None,
        names: str | Iterable[str | None] | None = None,
        progress: Progress | None = None,
    ) -> list[Run]:
        """Have an engine read each prompt, and store its States, text and tokens.

        Prompts are committed 64 at a time. A prompt's `mean` includes its attention sink at most
        layers, so capture `all` if you want to compare whole prompts.

        Args:
            engine: A `TorchEngine` or a `VllmEngine`.
            prompts: One text, or many prompts, each raw text or a list of chat messages. Or
                a table of them: a data frame, Arrow data, a dict of columns, or dicts as rows.
            layers: A layer, a list of layers, or `"all"`. The default is the engine's, usually the
                last.
            policy: Keep the `last` position, the `first`, their `mean`, or `all` as a trace.
            chat: Read each text as a user's message, through the model's chat template.
            text_column: The table's column of prompts. The default is its only column, or the one
                called `prompt`, `text`, `messages` or `conversations`. The others become metadata.
            names: A name for each prompt. It goes to the prompt's deepest State.
            progress: Called with the number of prompts done, and their total. Without it, a
                terminal or a notebook shows a bar.

        Returns:
            A run for each prompt, in order.
        """
        runs = runner.capture(
            self, engine, prompts, text_column, layers, policy, names, progress, as_chats=chat
        )
        return Listing(runs)

    def generate(
        self,
        engine: Engine,
        prompt: Prompt,
        mount: Mounts = (),
        *,
        conversation: str | None = None,
        recall: bool = False,
        deliver: DeliveryMode | None = None,
        resume: Ref | Checkpoint | None = None,
        checkpoint: bool = False,
        scope: str | None = None,
        parent: Ref | None = None,
        name: str | None = None,
        layers: Layers = None,
        policy: CapturePolicy | None = None,
        span: CaptureSpan = "reply",
        max_tokens: int = 64,
        min_tokens: int = 0,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        forced: Iterable[int] = (),
        logits: bool = False,
    ) -> Run:
        """Generate a reply with any number of States mounted, and record it all.

        Position 0 is the prompt's last token, which yields the reply's first. The span `prompt` is
        the positions up to 0, and `reply` is those from 0. A reply's last token is never read, so
        it has no row.

        A memory trace holds the new messages and the reply at layer 0, so that recall can deliver
        them as a State. It is `REF@0`, and is not in the run's `states`. Recalled words are never
        stored again.

        Args:
            engine: A `TorchEngine` or a `VllmEngine`.
            prompt: Raw text, or a list of chat messages. A last one of the assistant's is the start
                of the reply, unless it has `"prefix": False`.
            mount: A ref, a `Mount`, an offer or a plan from `recall`, a fitted adapter, or a list
                of them, which stack in order. With None, nothing is mounted. A fitted adapter makes
                another model, so the new States are filed under `base+name-hash`.
            conversation: A conversation to go on with. Text is then the user's next turn in it.
            recall: Give the model what was said earlier in `scope` that answers the user's last
                message. Text is then a user's message.
            deliver: Give that as a `state` or as `text`. The default is a State only on the models
                where that is known to work. If `state` is not possible, a warning says why.
            resume: Go on from this State, reply or turn, as a new branch. The prompt follows its
                `history`, and `conversation` only names the branch. The nearest exact checkpoint is
                used, if there is one. A compact one is used only if this is its name or id.
            checkpoint: Also save a checkpoint of the reply. After a compact one, it is compact too.
            scope: Whose conversation it is. Refs and names are looked up in that scope, and
                without one among what has none.
            parent: A State to record as the new States' parent. It does not change the prompt.
            name: A name for the deepest new State.
            layers: The layers to capture: one, a list, or `"all"`. The default is the engine's.
            policy: Keep the `last` position, the `first`, their `mean`, or `all` as a trace. The
                default is the engine's.
            span: Capture the positions of the `prompt`, the `reply`, or `both`.
            max_tokens: The most tokens to generate.
            min_tokens: The fewest tokens to generate. A reply that ends before a mount's last
                position leaves the mount unverified.
            temperature: The sampling temperature; 0 is greedy.
            top_p: Sample from the likeliest tokens that together have this probability.
            seed: Makes sampling repeatable.
            stop: A text, or several, that ends the reply.
            forced: Token ids that the reply must begin with, whatever the model would choose.
            logits: Also return the logits, `[tokens, vocabulary]`. They are not stored.

        Returns:
            The reply, with its States, a receipt for each mount, and what was `recalled`. A chat
            also stores a memory trace, unless it chooses its own capture and does not recall.

        Raises:
            NoAncestry: The history of `resume` has a gap.
            Damaged: The compact checkpoint is damaged.
            Incompatible: The engine cannot use the compact checkpoint, or cannot save one.
            Unverified: The engine's count does not prove every mount. The run is recorded first.
        """
        options = validated(
            runner.RunOptions,
            layers=layers,
            policy=policy,
            span=span,
            max_tokens=max_tokens,
            min_tokens=min_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            stop=stop,
            forced=forced,
            logits=logits,
            recall=recall,
            deliver=deliver,
            checkpoint=checkpoint,
        )
        place = validated(
            runner.Place,
            scope=scope,
            conversation=conversation,
            resume=None if resume is None else checkpoint_ref(resume),
            parent=None if parent is None else ref_text(parent),
            name=name,
        )
        calls = runner.StoreCalls(
            lambda label, seen: self.backend.call(operations.chat_history, label, seen),
            lambda ref, seen: self.backend.call(operations.get_history, ref, seen),
            lambda query: self.backend.call(operations.find_passages, query),
            checkpoint_calls(self.backend),
        )
        return runner.generate(self, engine, prompt, mount, place, options, calls)

    def recalled(self, ref: Ref, *, scope: str | None = None) -> Recalled:
        """Get the passages that were recalled for a reply, and how they were delivered.

        Args:
            ref: A State of the reply, the reply's id, or its turn, such as `chat#4`.
            scope: Find only this scope's, or with `""` only what has no scope.

        Raises:
            NotFound: Nothing fits the ref.
        """
        return self.backend.call(operations.recalled, ref_text(ref), scope)

    def receipts(self, ref: Ref | None = None, *, limit: int = 1000) -> list[Receipt]:
        """List the newest receipts of mounts, oldest first.

        A verified mount gives every State of its request a `mount` edge, even one below the mounted
        layer, which it did not change. A State under an unverified mount gets no such edge, so look
        at its receipts before you take it for unmounted. A receipt outlives its source.

        Args:
            ref: Only those of this source, adapter, child or request, or the one with this id.
            limit: The most to return.
        """
        text = None if ref is None else ref_text(ref)
        return self.backend.call(operations.list_receipts, text, limit).receipts

    def report_mount(
        self,
        source: Ref,
        *,
        model: str,
        engine: str,
        request_ids: list[str],
        counted: int | None,
        alpha: float,
        id: str | None = None,
        expected: int | None = None,
        layer: int | None = None,
        mode: MountMode = "add",
        positions: Placement | list[int] = "first",
        rows: list[int] | None = None,
        doubt: str | None = None,
        warnings: Iterable[str] = (),
        adapter: str | None = None,
    ) -> Receipt:
        """Record a mount that an engine made by itself, and judge it by the engine's count.

        The store cannot check the count, so the receipt is marked as `reported`.

        Args:
            source: The State that was mounted.
            model: The model that the engine runs.
            engine: Any words that tell which engine it was.
            request_ids: The requests that ran under the mount.
            counted: How far the engine's counter rose over those requests, or None if unknown.
            alpha: The scale of the mounted rows.
            id: An id for the receipt. Give one to make a retry safe.
            expected: The number of sampled positions. A mount on `all` needs it.
            layer: The block whose output was written. The default is the source's layer.
            mode: Whether the rows were added to the residual or replaced it.
            positions: Where they were written.
            rows: Which rows of a trace were mounted.
            doubt: Why even the right count would prove nothing.
            warnings: Anything else that the receipt should say.
            adapter: The name of a fitted adapter, if that was mounted. `source` is then its id.

        Raises:
            Conflict: The store ran one of the requests itself, and saw what was mounted.
            Unverified: The count does not prove the mount. The receipt is stored first.
        """
        report = validated(
            MountReport,
            **({} if id is None else {"id": id}),
            source=source,
            model=model,
            engine=engine,
            request_ids=request_ids,
            counted=counted,
            alpha=alpha,
            expected=expected,
            layer=layer,
            mode=mode,
            positions=positions,
            rows=rows,
            doubt=doubt,
            warnings=warnings,
            adapter=adapter,
        )
        return self.backend.call(operations.report_mount, report)

    # Checkpoints

    def checkpoint(self, engine: Engine, ref: Ref, *, scope: str | None = None) -> Checkpoint:
        """Save what a model needs to go on from a reply, so that `resume` need not read it again.

        It holds only what the nearest earlier checkpoint lacks, and nothing that recall put in. The
        logits after it differ from a replay's only by rounding, which in 16 bits can turn a near
        tie between two tokens. With a remote store, each resume downloads it with its parents.

        Args:
            engine: A `TorchEngine`.
            ref: A State, a reply's id, or a turn such as `chat#4`.
            scope: Find only this scope's, or with `""` only what has no scope.

        Returns:
            The new checkpoint, or the one that the turn already has.

        Raises:
            NoAncestry: The history has a gap.
            Incompatible: The engine, or the model's kind of cache, has no checkpoints.
        """
        history = self.backend.call(operations.get_history, checkpoint_ref(ref), scope)
        return runner.checkpoint(self, engine, history, checkpoint_calls(self.backend))

    def compact(
        self,
        engine: Engine,
        ref: Ref | Checkpoint,
        ratio: float = 8,
        name: str | None = None,
        *,
        scope: str | None = None,
    ) -> Checkpoint:
        """Save a smaller checkpoint. It is lossy, so `resume` uses it only by its name or id.

        The model repeats the history, and the keys and values that get the least attention lose
        bits or are dropped. Recurrent state, as in Qwen 3.5, is kept whole, so a short history
        shrinks little on such a model.

        Args:
            engine: A `TorchEngine`.
            ref: A State, a reply's id or a turn, or a compact checkpoint to shrink again.
            ratio: How many times smaller it is to be than the history's whole cache at 16 bits.
            name: What to resume it by. No State or checkpoint of its scope may have that name.
            scope: Find only this scope's, or with `""` only what has no scope.

        Returns:
            The checkpoint, with its `source` and its `method`.

        Raises:
            InvalidInput: The ratio is out of reach. The message names the highest that works.
            Conflict: The name is taken.
            Damaged: `ref` is a compact checkpoint that is damaged.
            Incompatible: The engine, or the model's kind of cache, has no checkpoints.
        """
        ratio = validated(runner.Shrinking, ratio=ratio).ratio
        history = self.backend.call(operations.get_history, checkpoint_ref(ref), scope)
        return runner.checkpoint(self, engine, history, checkpoint_calls(self.backend), ratio, name)

    def checkpoints(
        self, ref: Ref | None = None, *, name: str | None = None, scope: str | None = None
    ) -> list[Checkpoint]:
        """List checkpoints with their sizes, oldest first.

        Args:
            ref: Only those of this State, reply or turn, or the one with this name or id.
            name: Only those of this name, of which each scope may have one.
            scope: Only this scope's, or with `""` only those that have none.
        """
        text = None if ref is None else checkpoint_ref(ref)
        return self.backend.call(operations.list_checkpoints, text, name, scope).checkpoints

    def remove_checkpoint(self, ref: Ref | Checkpoint, *, scope: str | None = None) -> Checkpoint:
        """Remove a checkpoint, and return it as it was. Those that extend it stay usable.

        The bytes that they need stay on disk until the last of them is removed.

        Args:
            ref: The checkpoint, its name or id, or a State, reply or turn that has just one.
            scope: Find only this scope's, or with `""` only what has no scope.

        Raises:
            NotFound: No checkpoint fits.
            Conflict: Several do.
        """
        return self.backend.call(operations.remove_checkpoint, checkpoint_ref(ref), scope)

    def resumed(self, ref: Ref, *, scope: str | None = None) -> ResumeReceipt:
        """Get how a reply was given its history, and how many tokens the engine read.

        Args:
            ref: A State of the reply, the reply's id, or its turn, such as `chat#4`.
            scope: Find only this scope's, or with `""` only what has no scope.

        Raises:
            NotFound: Nothing fits the ref, or that reply was not resumed.
        """
        return self.backend.call(operations.resumed, ref_text(ref), scope)

    # Handing States on

    def export(
        self,
        selection: Refs | None,
        path: str | os.PathLike[str],
        format: ExportFormat | None = None,
        *,
        where: Where = None,
        dtype: Dtype | None = None,
        overwrite: bool = False,
    ) -> Exported:
        """Write States to a file on this machine. It appears whole or not at all.

        Only sigcap ingests again as the same State, and the other formats come back as new ones. A
        sigcap file carries the State's name, labels and parents, but no turns or receipts, so the
        next store takes a `mount` edge on its word. `merge` brings those too.

        `gguf` and `vllm-lens` take one row for each layer, and neither a trace, the embedding nor
        `final_norm`. llama.cpp cannot steer block 0 either. Both engines add the State of layer *i*
        to the output of block *i*, at every position and at its own length.

        A table includes the States' text, whatever its scope, and no erasure reaches an exported
        file.

        Args:
            selection: Refs and patterns, as for `select`.
            path: The file. A folder, or a path without a suffix, gets a sigcap file for each State.
            format: The format. The default is the one that the path's suffix means.
            where: Only those whose metadata fits, as for `search`. The selection may then be None.
            dtype: The dtype. The default loses no bit. One that a value would overflow is refused.
            overwrite: Replace a file that exists.
        """
        from manifold.export import writer

        return writer.export(self, selection, where, path, format, dtype, overwrite)

    def to_arrow(
        self, selection: Refs | None = None, *, where: Where = None, dtype: Dtype | None = None
    ) -> "pa.Table":
        """Read States of one space as a table, for pandas, Polars or scikit-learn.

        Args:
            selection: Refs and patterns, as for `select`. Its order is kept.
            where: Only those whose metadata fits, as for `search`. The selection may then be None.
            dtype: The vectors' dtype. The default is float32, or float64 if a State is.

        Returns:
            A row for each row of each State, with its `id`, `name`, `text` and provenance, a column
            for each label, and `vector`. A label that has such a name, like `source`, is in
            `metadata.source`. A label of mixed types becomes a column of text. The text of every
            scope is included.

        Raises:
            Incompatible: The States are of several spaces.
        """
        from manifold.export import reader

        return reader.to_arrow(self, selection, where, dtype)

    def dataset(
        self,
        selection: Refs | None = None,
        columns: str | Iterable[str] | None = None,
        *,
        where: Where = None,
        dtype: Dtype | None = None,
    ) -> "Dataset":
        """Offer the rows of States of one space to a torch DataLoader, which may have workers.

        The rows are copied to the disk once, for as long as the dataset lives. It follows
        `annotate`, and raises NotFound once any of its States is removed.

        It sees another process's change within 10 ms, or within a second if the store is remote. A
        local store keeps the copy in `cache/`, where an erasure empties it. A remote one keeps it
        in the temporary folder, and empties it when it is next read.

        Args:
            selection: Refs and patterns, as for `select`. Its order is kept.
            columns: What an item has beside `vector`, among `id`, `row`, `text` and the labels. The
                default is all that these States have.
            where: Only those whose metadata fits, as for `search`. The selection may then be None.
            dtype: The vectors' dtype. The default is float32, or float64 if a State is.

        Returns:
            A sequence of dicts. A missing number is NaN there, and missing text is empty.

        Raises:
            Incompatible: The States are of several spaces.
            NotFound: None of them has one of the `columns`.
        """
        from manifold.export import dataset, reader

        states, chosen = reader.select_matrix(self, selection, where, dtype)
        return dataset.Dataset(self, states, columns, chosen)

    def batches(
        self,
        selection: Refs | None = None,
        size: int = 1024,
        *,
        where: Where = None,
        dtype: Dtype | None = None,
    ) -> "Iterator[TrainingBatch]":
        """Read States of one space as matrices, in one pass that keeps no copy.

        Args:
            selection: Refs and patterns, as for `select`. Its order is kept.
            size: How many rows a batch has.
            where: Only those whose metadata fits, as for `search`. The selection may then be None.
            dtype: The matrices' dtype. The default is float32, or float64 if a State is.

        Returns:
            Pairs of (States, matrix). Row i is from State i, so a trace is listed once for each of
            its rows.
        """
        from manifold.export import reader

        return reader.batches(self, selection, where, size, dtype)

    # Models

    def models(self) -> list[Model]:
        """List every model, with its width, aliases and States per layer."""
        return self.backend.call(operations.list_models).models

    def declare_model(
        self, name: str, width: int, blocks: int | None = None, architecture: str | None = None
    ) -> Model:
        """Fix a model's width before its first State, or record more about it.

        Args:
            name: The model's name.
            width: The width of its residual stream.
            blocks: How many decoder blocks it has.
            architecture: Its architecture, such as `gemma4`.
        """
        return self.backend.call(operations.declare_model, name, width, blocks, architecture)

    def alias_model(self, alias: str, model: str) -> Model:
        """Say that a path or another name means a model. No id changes.

        A host path is shortened to its last two parts, such as `org/name`. A second path with the
        same short name may be another model, so its files are refused until you alias it, to that
        model or to one that you declare. An alias can be pointed elsewhere later.

        Args:
            alias: The path or name, as files give it.
            model: The model that it means.
        """
        return self.backend.call(operations.alias_model, alias, model)

    def rename_model(self, model: str, name: str) -> Model:
        """Give a model a new name. The old one stays as an alias, and no id changes.

        Args:
            model: The model.
            name: Its new name.
        """
        return self.backend.call(operations.rename_model, model, name)

    def remove_model(self, model: str) -> Model:
        """Remove a model and every State of it, and return the model as it was.

        Args:
            model: The model.
        """
        return self.backend.call(operations.remove_model, model)

    # Other stores

    def merge(
        self,
        source: "BaseStore | str | os.PathLike[str]",
        selection: Refs | None = None,
        *,
        where: Where = None,
        ancestor_text: bool = False,
        as_model: Mapping[str, str] | None = None,
        dry_run: bool = False,
        api_key: str | None = None,
        endpoint_url: str | None = None,
        progress: Progress | None = None,
    ) -> MergeReport:
        """Bring in another store's States, with their text, names, lineage and conversations.

        It only adds, and never changes the source. Run it again after a kill, or for what is new.

        A backup, or a store that is read-only or of an older format, is first copied whole into
        `manifold/merging` in your cache folder. A dry run into a server finds no clashes.

        Two conversations are one if they share a request, or have one name and one is the start of
        the other. Otherwise a taken name becomes `chat~2` or `chat@scope`. If a conversation went
        on in both stores, the source's later turns become a branch. A removal or an erasure in the
        source deletes nothing here, and a note tells you of words that you should erase too.

        Args:
            source: A store, its folder, a server's URL, or a backup in a bucket or a folder.
            selection: Refs and patterns in the source, which come with their lineage. The default
                is everything.
            where: Only States whose metadata in the source fits, as for `search`.
            ancestor_text: Also bring the text of the ancestors that the selection has only by
                mount, derived, mapped or recalled edges. Without it they lack their turns, token
                ids and text labels, and memory traces stay behind. Other traces still come, and
                someone who has the model can read words out of a trace.
            as_model: The name here of a model of the source, as `{"theirs": "ours"}`.
            dry_run: Report what would happen, and store nothing.
            api_key: The key or the read key of a source that is a server's URL.
            endpoint_url: The S3 endpoint of a backup, for R2 and its like.
            progress: Called with the number of States done, and their total.

        Returns:
            What came. A clash or a damaged State is listed there, and does not stop the rest.

        Raises:
            NotFound: There is no such source, or nothing in it fits the selection or `as_model`.
        """
        from manifold import merging

        terms = None if selection is None else ref_list(selection)
        given = source.backend if isinstance(source, BaseStore) else os.fspath(source)
        with merging.open_source(given, api_key, endpoint_url) as opened:
            plan = opened.plan(terms, where, ancestor_text=bool(ancestor_text))
            merge = merging.Merge(opened, plan, as_model or {})
            return merge.run(self.backend, progress, dry_run=dry_run)

    # Integrity

    def verify(
        self,
        *,
        repair: bool = False,
        accept: bool = False,
        backup: bool = False,
        progress: Progress | None = None,
    ) -> Verification:
        """Read the whole store, and check every catalog row and tensor against its checksum.

        Writers go on during a check. They wait during a repair, which needs free disk for up to
        three copies of the catalog, or for one of a damaged table. Whatever it cannot wholly
        restore is kept in `damaged/`, where later repairs look again. A State that stays damaged
        can block searches of its space until you `remove` it, and an ingest with `restore` then
        brings it back from its file.

        If rows are lost together with their checksums, as when the catalog is cut short, a repair
        changes nothing: pull the backup into a new folder. A store of format 1 got its rows'
        checksums when it was migrated, so they cannot show earlier damage.

        Args:
            repair: Also restore what is damaged, from its checksum, an older file, a cache or the
                backup. It takes only what matches the checksum, and never removes a State.
            accept: Repair, and then give up on the catalog rows that nothing can restore. Those
                that are well formed stay as they now read, and the rest go. The notes name each.
                A State whose row goes leaves the store, until you ingest its file again.
            backup: Also read every byte of the backup's newest snapshot. With `repair`, mend it.
            progress: Called with the number of States done, and their total. A remote store does
                not call it.

        Returns:
            What is damaged, and what was repaired.

        Raises:
            InvalidInput: `backup` is set, and the store has none.
            Unavailable: The backup could not be reached, or a repair has no room on the disk.
        """
        return self.backend.call(operations.verify, repair, accept, backup, progress)

    def prune(
        self,
        url: str | os.PathLike[str] | None = None,
        *,
        keep: int,
        dry_run: bool = False,
        endpoint_url: str | None = None,
        progress: Progress | None = None,
    ) -> Pruning:
        """Push a self-contained snapshot, and delete old ones with all that only they need.

        Afterwards the backup holds nothing that the store has erased, so no snapshot from before
        the last erasure is kept.

        A snapshot of store format 1 does not record erasures, so it is kept only if nothing was
        ever removed. If a prune is killed, run it again. Whoever has a server's write key can prune
        its backup, unless the bucket's keys may not delete.

        Args:
            url: The backup, as for `push`. A remote store prunes only the last one that it used.
            keep: How many snapshots stay, counting the new one.
            dry_run: Only say which snapshots would go.
            endpoint_url: The S3 endpoint, for R2 and its like.
            progress: Called with the number of new States pushed, and their total.

        Raises:
            Conflict: The store does not descend from the newest snapshot. Pull first.
            Damaged: A snapshot that is to stay is damaged. Nothing was deleted.
        """
        if not isinstance(self.backend, LocalBackend) and (url, endpoint_url) != (None, None):
            raise InvalidInput("A server prunes only the backup that it last used. Give no URL.")
        url = os.fspath(url) if isinstance(url, os.PathLike) else url
        return self.backend.call(operations.prune, keep, dry_run, url, endpoint_url, progress)

    def status(self) -> Status:
        """Count what the last backup lacks. It does not contact the bucket."""
        return self.backend.call(operations.get_status)


class Store(BaseStore):
    """A folder of States. Get one with `manifold.open`.

    Any number of threads and processes may use one store at once. A call that returns has put its
    change on disk. A store can be pickled and handed to a worker, which opens it anew.

    Workers may be forked or spawned. A fork waits up to ten seconds for other threads' calls, and
    if one is still running then, the child gets `Unavailable`. A pickled State is only a ref, so
    read its tensor with `store.get(state).tensor`.

    On a full disk, a write raises `Unavailable` while reads and searches go on. Even a removal
    needs a little room, so free some elsewhere or delete `cache/`. Writes then work again without
    reopening.

    Attributes:
        path: The store's folder.
        storage: The catalog and the tables. It is for Manifold's own use, and may change.
    """

    backend: LocalBackend

    def __init__(self, storage: Storage, backend: LocalBackend | None = None) -> None:
        super().__init__(backend or LocalBackend(storage))
        self.storage = storage
        self.path = storage.root

    def __reduce__(self) -> tuple[type["Store"], tuple[Storage]]:
        return Store, (self.storage,)

    def __repr__(self) -> str:
        size = ""
        with suppress(ManifoldError):
            size = f": {validation.counted(len(self), 'State')}"
        return validation.escape(f"<Store {self.path}{size}>")

    def __len__(self) -> int:
        return self.storage.states.count()

    def push(
        self,
        url: str | os.PathLike[str] | None = None,
        *,
        endpoint_url: str | None = None,
        progress: Progress | None = None,
    ) -> Transfer:
        """Add a snapshot of the store to its backup, if anything is new. Writers go on meanwhile.

        Even with nothing new, it checks the backup, and sends again what is missing or changed.

        That check goes by the bucket's ETags, so only `verify(backup=True)` finds bytes that have
        rotted. A snapshot leaves out the caches, and the exchanges that still wait in a gateway's
        spool. A push needs free disk for a copy of the catalog. If it is killed, the last snapshot
        stays the newest, and the next push keeps most of what was sent.

        Args:
            url: The backup: a folder, or `s3://bucket/prefix`. The default is the last one used.
            endpoint_url: The S3 endpoint, for R2 and its like.
            progress: Called with the number of States done, and their total.

        Raises:
            Conflict: The store does not descend from the newest snapshot there, or is a partial
                copy of that backup.
            Damaged: Something that must be sent is damaged in the store too.
        """
        from manifold.backup.push import push

        return push(self.storage, url, endpoint_url, progress)

    def pull(
        self,
        url: str | os.PathLike[str] | None = None,
        *,
        snapshot: int | None = None,
        partial: bool = False,
        endpoint_url: str | None = None,
        progress: Progress | None = None,
    ) -> Transfer:
        """Restore a snapshot of a backup into this store.

        The store must be empty, or an earlier point of the same history, so to go back pull into
        a new folder. The snapshot is checked, and appears in one commit or not at all. A pull
        that brings an erasure takes the same bytes off this disk.

        Args:
            url: The backup: a folder, or `s3://bucket/prefix`. The default is the last one used.
            snapshot: The snapshot's number. The default is the newest.
            partial: If the backup is damaged, restore all that is sound, and name the other
                States in the result's `lost`. A store that lacks any cannot push to that backup.
                Push it to a new one, or pull again before you edit it, once the old is mended.
            endpoint_url: The S3 endpoint, for R2 and its like.
            progress: Called with the number of States done, and their total.

        Raises:
            Conflict: The store has changes that the snapshot lacks.
            Damaged: The backup is damaged, or with `partial` its catalog is. Nothing was pulled.
        """
        from manifold.backup.pull import pull

        return pull(self.storage, url, snapshot, endpoint_url, progress, partial=partial)


class Lineage:
    """`store.lineage`: the recorded edges between States. No edge is ever inferred.

    A transcript makes each reply's States the children of the previous reply's, layer by layer. At
    a layer that the previous reply lacks, the parent is its deepest State. Where that reply has no
    State of the model, no request id, or an id that fits several requests, the child is `broken`
    and never a root. Only a `mapped` edge may join two models.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def link(self, parent: Ref, child: Ref, *, allow_missing: bool = True) -> Edge:
        """Declare that one State came from another. A cycle is refused.

        Args:
            parent: The earlier State. If you give its full id, it may arrive later. Until then the
                child's ancestry is `broken`, which a warning says.
            child: The State that came from it.
            allow_missing: If false, refuse a parent that has not arrived.

        Raises:
            NotFound: A ref fits nothing, or the parent is a stored State's id with a typo.
            NoAncestry: The parent has not arrived, and `allow_missing` is false.
        """
        return self._link([(parent, child)], allow_missing)[0]

    def link_many(
        self, pairs: Iterable[tuple[Ref, Ref]], *, allow_missing: bool = True
    ) -> list[Edge]:
        """Declare many edges in one commit: all of them, or none.

        Args:
            pairs: Each edge as (parent, child).
            allow_missing: As for `link`.
        """
        return self._link(pairs, allow_missing)

    def _link(self, pairs: Iterable[tuple[Ref, Ref]], allow_missing: bool) -> list[Edge]:
        edges = [operations.Link(parent=ref_text(a), child=ref_text(b)) for a, b in pairs]
        made = self._backend.call(operations.link, edges, allow_missing)
        if missing := len(made.warnings):
            others = f" In all, {missing:,} edges lack their parent." if missing > 1 else ""
            warn(made.warnings[0] + others, stacklevel=3)
        return made.edges

    def unlink(self, parent: Ref, child: Ref) -> State:
        """Cut the edges between two States, and return the child. Ingest does not restore them.

        Args:
            parent: The earlier State. For one that is missing, give the id that the error named.
            child: The State that came from it.
        """
        return self._backend.call(operations.unlink, ref_text(parent), ref_text(child))

    def declare_root(self, ref: Ref) -> State:
        """Record that a State has no parents, and return it.

        Args:
            ref: The State.
        """
        return self._backend.call(operations.declare_root, ref_text(ref))

    def ancestors(self, ref: Ref, kinds: Iterable[str] | None = None) -> Walk:
        """Walk up from a State, nearest first.

        Args:
            ref: The State.
            kinds: Follow only these kinds of edge, such as `turn` or `mount`.

        Raises:
            NoAncestry: Its ancestry is `unknown` or `broken`.
        """
        return self._backend.call(operations.ancestors, ref_text(ref), edge_kinds(kinds))

    def descendants(self, ref: Ref, kinds: Iterable[str] | None = None) -> Walk:
        """Walk down from a State, nearest first.

        Args:
            ref: The State.
            kinds: Follow only these kinds of edge, such as `turn` or `mount`.

        Returns:
            The walk. If a recorded child is not in the store, it is in `gaps` and `complete` is
            false.
        """
        return self._backend.call(operations.descendants, ref_text(ref), edge_kinds(kinds))

    def path(self, a: Ref, b: Ref) -> Walk:
        """Find the States from one to another: the direct line, or one over a common ancestor.

        Args:
            a: The first State of the path.
            b: The last.

        Raises:
            NoAncestry: No recorded edges join them.
        """
        return self._backend.call(operations.path, ref_text(a), ref_text(b))

    def common_ancestors(self, a: Ref, b: Ref) -> Walk:
        """Find the ancestors that two States share, nearest first.

        Args:
            a: One State. It counts as shared if `b` descends from it.
            b: The other, which counts likewise.

        Raises:
            NoAncestry: The ancestry of either is `unknown` or `broken`.
        """
        return self._backend.call(operations.common_ancestors, ref_text(a), ref_text(b))

    def graph(self) -> "nx.DiGraph[str]":
        """Build a networkx graph of every State's id, with edges from parent to child."""
        whole = self._backend.call(operations.graph)
        return lineage_graph(whole.states, whole.edges)


class Derive:
    """`store.derive`: make a new State from stored ones of one space.

    The inputs become its parents, and the same recipe on the same inputs gives the same State.

    Copied rows keep their bits. Anything else is computed in float64, and stored as float32 unless
    an input was float64. A pattern other than `name/` leaves out States that were themselves
    derived, so that a result never feeds its own repetition. Give those by name or id.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def reduce(
        self,
        trace: Ref,
        to: Reduction = "mean",
        *,
        skip_sinks: bool | None = None,
        name: str | None = None,
    ) -> Derived:
        """Reduce a trace to one row.

        Args:
            trace: The trace.
            to: Its `mean`, its `last` row or its `first`.
            skip_sinks: Leave out its attention sinks. By default a `mean` does, and `last` and
                `first` do not.
            name: A name for the new State.
        """
        recipe = validated(recipes.Reduce, source=ref_text(trace), to=to, skip_sinks=skip_sinks)
        return self._store(recipe, name)

    def slice(
        self, trace: Ref, rows: int | slice | Iterable[int], *, name: str | None = None
    ) -> Derived:
        """Copy some rows of a trace, with their bits unchanged.

        Args:
            trace: The trace.
            rows: A row, a slice, or a list of rows in the order wanted.
            name: A name for the new State.
        """
        source = self._backend.call(operations.get_state, ref_text(trace))
        if not (chosen := row_numbers(source, rows)):
            raise InvalidInput(
                f"That picks no row of {source}. Pick some from 0 to {source.rows - 1}."
            )
        return self._store(validated(recipes.Slice, source=source.id, rows=chosen), name)

    def mean(
        self,
        states: Refs | None = None,
        *,
        where: Where = None,
        skip_sinks: bool | None = None,
        name: str | None = None,
    ) -> Derived:
        """Average some States. Each counts once, and a trace by the mean of its rows.

        Args:
            states: Refs and patterns, as for `store.select`.
            where: Use only those whose metadata fits, as for `store.search`. It needs no
                `states`.
            skip_sinks: By default each trace's attention sinks are left out. True also leaves out
                rows of over ten times the median norm of all the inputs, and False keeps every row.
            name: A name for the new State.
        """
        if states is None and not where:
            raise InvalidInput("Give the States to average, a `where` filter, or both.")
        sources = ref_list("model/*" if states is None else states)
        recipe = validated(recipes.Mean, sources=sources, skip_sinks=skip_sinks)
        return self._store(recipe, name, where)

    def difference(
        self,
        plus: Refs,
        minus: Refs,
        *,
        where: Where = None,
        skip_sinks: bool | None = None,
        name: str | None = None,
    ) -> Derived:
        """Subtract the mean of some States from the mean of others, as for a steering vector.

        Args:
            plus: The States on the positive side, as refs and patterns.
            minus: The States on the negative side.
            where: On both sides, use only States whose metadata fits, as for `store.search`.
            skip_sinks: By default each trace's attention sinks are left out. True also leaves out
                rows of over ten times the median norm of all the inputs, and False keeps every row.
            name: A name for the new State.

        Returns:
            The direction. Its `separation` says whether it tells held-out States apart.
        """
        sides = {"plus": ref_list(plus), "minus": ref_list(minus)}
        return self._store(
            validated(recipes.Difference, skip_sinks=skip_sinks, **sides), name, where
        )

    def sum(
        self, weights: Mapping[Ref, float] | Iterable[tuple[Ref, float]], *, name: str | None = None
    ) -> Derived:
        """Take a weighted sum of States that have equally many rows.

        Args:
            weights: Each State with its weight, as a mapping or as pairs.
            name: A name for the new State.
        """
        pairs = validation.pairs(weights, "The weights", "{ref: weight}")
        terms = {"sources": [ref_text(ref) for ref, _ in pairs], "weights": [w for _, w in pairs]}
        return self._store(validated(recipes.Sum, **terms), name)

    def normalize(self, state: Ref, norm: float = 1.0, *, name: str | None = None) -> Derived:
        """Scale each row of a State to one length.

        Args:
            state: The State.
            norm: The Euclidean length of each new row.
            name: A name for the new State.
        """
        return self._store(validated(recipes.Normalize, source=ref_text(state), norm=norm), name)

    def project_out(
        self, state: Ref, directions: Refs, *, where: Where = None, name: str | None = None
    ) -> Derived:
        """Remove from each row of a State its part along some directions.

        Args:
            state: The State.
            directions: The States whose rows span what is removed, as refs and patterns.
            where: Use only directions whose metadata fits, as for `store.search`.
            name: A name for the new State.
        """
        inputs = {"source": ref_text(state), "directions": ref_list(directions)}
        return self._store(validated(recipes.ProjectOut, **inputs), name, where)

    def _store(self, recipe: Recipe, name: str | None, where: Where = None) -> Derived:
        derivation = validated(Derivation, recipe=recipe, name=name, where=where)
        return self._backend.call(operations.derive, derivation)


def _terms(selection: Refs | None) -> list[str] | None:
    return None if selection is None else ref_list(selection)


def _search_options(
    k: int, metric: Metric, named_only: bool, where: Where, experiments: bool, **filters: object
) -> dict[str, Any]:
    """Check what every search takes, and return it as keyword arguments that JSON can carry."""
    query = SearchQuery.of(k, metric, named_only, {})
    options = {"k": query.k, "metric": query.metric, "named_only": bool(named_only)}
    return options | {"where": where, "experiments": bool(experiments)} | parse_filters(filters)


def checkpoint_calls(backend: Backend) -> CheckpointCalls:
    """Return the calls by which a run loads and saves checkpoints."""
    return CheckpointCalls(
        lambda key: backend.call(operations.history_by_key, key),
        lambda query: backend.call(operations.find_checkpoint, query),
        backend.read_segment,
        backend.upload_segment,
        lambda draft: backend.call(operations.store_checkpoint, draft),
    )


def local_storage(store: BaseStore) -> Storage:
    """Return a store's storage, for the lab. Raises InvalidInput for a remote store."""
    if not isinstance(store, Store):
        raise InvalidInput("That needs a local store. Get one with manifold.open.")
    return store.storage
