"""Store a bundle's States, with their names, labels and lineage, inside a write.

A State that is here already only gains what it lacks, so whatever the user did to it stays.
"""

from collections.abc import Iterator

from manifold.codecs import text_rows
from manifold.errors import Conflict, Incompatible, InvalidInput
from manifold.ingest import erased, write
from manifold.lineage import ancestry, edge_sync, links
from manifold.merge import models
from manifold.merge.records import Bundle, Outcome, PortableState
from manifold.schemas import metadata, names, tensors
from manifold.schemas.literals import MEMORY_TIER
from manifold.schemas.states import Payload, State, StateDraft, short_label
from manifold.storage import Storage, refs, scopes
from manifold.storage.catalog.erasures import Reach
from manifold.storage.catalog.models import ModelRow
from manifold.storage.catalog.portable import Portable
from manifold.storage.catalog.states import unpack_array
from manifold.validation import counted, quoted


def lacking(storage: Storage, ids: list[str]) -> list[str]:
    """Keep the ids of the States that the store has never had."""
    with storage.read():
        known = storage.states.present(ids).union(
            each.id for each in storage.states.tombstones(ids)
        )
    return [state_id for state_id in ids if state_id not in known]


def store(storage: Storage, bundle: Bundle, outcome: Outcome) -> None:
    """Store the new States, and add to the others."""
    _Writer(storage, outcome).merge(bundle)


class _Writer:
    def __init__(self, storage: Storage, outcome: Outcome) -> None:
        self._storage = storage
        self._rows = Portable(storage.db)
        self._outcome = outcome
        self._changed: set[str] = set()

    def merge(self, bundle: Bundle) -> None:
        storage, counts = self._storage, self._outcome.counts
        offered = self._without_erased_text(bundle.states)
        ids = [each.id for each in offered]
        present = storage.states.present(ids)
        removed = {each.id for each in storage.states.tombstones(ids)}
        new = [s for s in offered if s.id not in present and s.id not in removed]
        drafts = dict(self._drafts(new))
        barred = self._barred(new, drafts) if storage.erasures.exist() else set()
        new = [each for each in new if each.id in drafts and each.id not in barred]
        placed = list(self._with_models(bundle, new, drafts))
        write.insert_states(storage, [(model, drafts[theirs.id]) for model, theirs in placed])

        added = {theirs.id for _, theirs in placed}
        here = [each for each in offered if each.id in present or each.id in added]
        self._add_lineage(here, self._rows.cuts(present))
        self._add_labels([each for each in here if each.id in present])
        owned = [each for each in here if each.scopes or each.name]
        pairs = list(zip(owned, storage.states.by_ids([each.id for each in owned]), strict=True))
        for theirs, ours in pairs:
            if theirs.scopes and theirs.id in added:
                self._keep_in_scope(theirs, ours)
        if [ours for theirs, ours in pairs if self._add_name(theirs, ours)]:
            edge_sync.resolve_branches(storage)
        storage.experiments.mark({s.id: s.experiment for _, s in placed if s.experiment})
        counts.update(
            states=len(added),
            present=len(present),
            updated=len(self._changed & present),
            removed=len(removed) + len(barred),
        )

    def _without_erased_text(self, states: list[PortableState]) -> list[PortableState]:
        """Take from States the added text that an erased turn had, unless anyone might say it.

        The States of an erased request lose their text labels too.
        """
        erasures = self._storage.erasures
        if not erasures.exist():
            return states
        digests = {
            at: erased.text_digest(each.text)
            for at, each in enumerate(states)
            if each.text and len(each.text.encode()) >= erased.DISTINCTIVE_BYTES
        }
        kept = [
            each.model_copy(update={"metadata": metadata.without_words(each.metadata)})
            if each.request_id and (erasures.reach(each.request_id) or 0) >= Reach.WORDS
            else each
            for each in states
        ]
        for at in erased.barred_indexes(self._storage, digests, None):
            kept[at] = kept[at].model_copy(update={"text": None})
            self._outcome.note(
                _label(kept[at]), "erased", "Its text was erased here, and stays out."
            )
        return kept

    # New States

    def _drafts(self, new: list[PortableState]) -> Iterator[tuple[str, StateDraft]]:
        """Draft the States that came with a tensor, and check each against its id."""
        for theirs in new:
            if "tensor" not in theirs.arrays:
                continue
            try:
                draft = _draft(theirs)
            except (InvalidInput, LookupError, TypeError, ValueError):
                draft = None
            if draft and draft.id == theirs.id:
                yield theirs.id, draft
            else:
                self._outcome.damage(_label(theirs), "Its tensor does not match its id.")

    def _barred(self, new: list[PortableState], drafts: dict[str, StateDraft]) -> set[str]:
        """Return the new States that hold erased words."""
        storage, barred = self._storage, set[str]()
        erasures, drafted = storage.erasures, [each for each in new if each.id in drafts]
        for theirs in drafted:
            if theirs.request_id and any(map(erasures.reach, theirs.follows)):
                erasures.bar_requests([theirs.request_id], Reach.PROMPT)
        refused = erased.refused_drafts(storage, list(drafts.values()), restore=False)
        coming = set[str]()
        for theirs in drafted:
            absent = theirs.copies.keys() - coming - storage.states.present(theirs.copies)
            if (
                (theirs.id in refused and not self._is_own_memory(theirs))
                or self._rows.erased_states(absent)
                or any(erasures.reach(theirs.copies[each]) for each in absent)
            ):
                barred.add(theirs.id)
            else:
                coming.add(theirs.id)
        return barred

    def _is_own_memory(self, theirs: PortableState) -> bool:
        """Return whether it is a memory trace of turns that stay, though their history does not."""
        storage, request = self._storage, theirs.request_id or ""
        if theirs.tier != MEMORY_TIER or storage.erasures.reach(request) != Reach.PROMPT:
            return False
        replies = storage.turns.replies_for_requests(names.request_id_forms(request))
        own = [turn.text for reply, _ in replies for turn in storage.turns.with_prompts(reply)]
        return text_rows.is_within(theirs.metadata, own)

    def _with_models(
        self, bundle: Bundle, new: list[PortableState], drafts: dict[str, StateDraft]
    ) -> Iterator[tuple[ModelRow, PortableState]]:
        """Pair each State with its model here, in order, and leave out those that clash."""
        storage, rows = self._storage, {}
        wanted = {each.model for each in new}
        for model in (model for model in bundle.models if model.name in wanted):
            try:
                with storage.savepoint():
                    rows[model.name] = models.resolve(
                        storage, model, bundle.as_model.get(model.name)
                    )
            except (Conflict, Incompatible) as clash:
                self._outcome.clash(model.name, "model", str(clash))
        for theirs in (each for each in new if each.model in rows):
            try:
                rows[theirs.model].require_fit(
                    drafts[theirs.id].payload.tensor.shape[1], theirs.layer
                )
                self._require_own_request(theirs)
            except (Conflict, Incompatible) as clash:
                self._outcome.clash(_label(theirs), "state", str(clash))
            else:
                yield rows[theirs.model], theirs

    def _require_own_request(self, theirs: PortableState) -> None:
        """Raise Conflict if a State's request id would bind it to another scope's turns."""
        if theirs.request_id and any(theirs.scopes):
            forms = names.request_id_forms(theirs.request_id)
            replies = [turn for turn, _ in self._storage.turns.replies_for_requests(forms)]
            for turn, scope in self._storage.conversations.scopes_of(replies).items():
                if scope not in theirs.scopes:
                    raise Conflict(
                        f"Its request id here belongs to {self._storage.turns.label(turn)}, of "
                        "another scope, so it did not come. If that is its conversation, give it "
                        "the same scope in both stores with `manifold scope`."
                    )

    def _keep_in_scope(self, theirs: PortableState, ours: State) -> None:
        """Mark whose a State is, if the turns or the sources that say so did not come."""
        owners = scopes.owners(self._storage, ours)
        # Unscoped words that were assigned to a scope here stay in it.
        if missing := set(theirs.scopes) - owners - ({None} if owners else set()):
            self._storage.conversations.mark([ours.id], owners | missing)

    # What any State may gain

    def _add_lineage(self, states: list[PortableState], cuts: dict[str, list[str]]) -> None:
        """Add the source's edges and roots. `cuts` has the parents that are cut off here."""
        storage, ids = self._storage, [each.id for each in states]
        edges, roots, changed = self._rows.edges(ids), self._rows.roots(ids), []
        for theirs in (each for each in states if each.edges or each.roots):
            ours, cut = edges[theirs.id], cuts.get(theirs.id, [])
            # Turn edges are worked out from the turns, where those are here.
            has_turns = bool(storage.turns.replies_of(theirs.id))
            known = {edge[:3] for edge in ours}
            offered = [
                edge._replace(child=theirs.id)
                for edge in theirs.edges
                if edge[:3] not in known and not (has_turns and edge.kind == "turn")
            ]
            is_root = "declared" in roots[theirs.id] and not ours and "declared" not in theirs.roots
            fresh = [] if is_root else [edge for edge in offered if edge.parent not in cut]
            if kept := len(offered) - len(fresh):
                why = "It is a declared root here" if is_root else "It was cut loose here"
                reason = f"{why}, so {counted(kept, 'edge')} to a parent stayed out."
                self._outcome.note(_label(theirs), "kept", reason)
            if fresh and not has_turns:  # A gap that the source has filled since.
                for edge in ours:
                    if edge.kind == "turn" and edge.gap and edge not in theirs.edges:
                        storage.edges.delete(edge)
            for edge in fresh:
                if edge.gap not in (None, "cycle", "model"):
                    storage.edges.put(edge)
                elif (gap := links.record_edge(storage, edge)) and gap != edge.gap:
                    why = "would close a cycle" if gap == "cycle" else "is of another model here"
                    reason = f"Its parent {edge.parent[:8]} {why}. `unlink` the edge that is wrong."
                    self._outcome.clash(_label(theirs), "edge", reason)
            marks = set(theirs.roots) - set(roots[theirs.id]) - ({"turn"} if has_turns else set())
            for kind in marks:
                storage.edges.mark_root(theirs.id, kind)
            changed += [theirs.id] if fresh or marks else []
        ancestry.refresh(storage, changed)
        self._changed.update(changed)

    def _add_labels(self, states: list[PortableState]) -> None:
        """Give stored States the text, token ids and labels that they lack."""
        labels, ids = self._storage.labels, [each.id for each in states]
        stored, annotated = labels.metadata(ids), labels.annotated(ids)
        updates: dict[str, metadata.Metadata] = {}
        had, texts = labels.texts(ids, added_only=True), {}
        for theirs in states:
            if theirs.text is not None and theirs.id not in had:
                texts[theirs.id] = theirs.text
            elif theirs.text not in (None, had.get(theirs.id)):
                reason = "It has another text in the source, and keeps the one that it has here."
                self._outcome.note(_label(theirs), "kept", reason)
            ours = stored[theirs.id]
            for key, value in theirs.metadata.items():
                if metadata.is_reserved(key) or metadata.same(ours.get(key), value):
                    continue
                if key in annotated.get(theirs.id, ()):
                    reason = (
                        f"Its {quoted(key)} stays as you annotated it, and not {quoted(value)}."
                    )
                    self._outcome.note(_label(theirs), "kept", reason)
                elif key in ours:
                    reason = (
                        f"Its {quoted(key)} is {quoted(value)} in the source, and stays "
                        f"{quoted(ours[key])}. Choose a value with `manifold annotate`."
                    )
                    self._outcome.clash(_label(theirs), "metadata", reason)
                else:
                    updates.setdefault(theirs.id, {})[key] = value
            token_ids = theirs.arrays.get("token_ids")
            if token_ids and self._rows.fill_token_ids(theirs.id, token_ids):
                self._changed.add(theirs.id)
        labels.update(updates)
        labels.add_texts(texts)
        self._changed.update(updates, texts)

    def _add_name(self, theirs: PortableState, ours: State) -> bool:
        """Give a State its name in the source, and return whether that changed it."""
        if not theirs.name or names.name_key(theirs.name) == names.name_key(ours.name or ""):
            return False
        if self._storage.aliases.was_renamed(ours.id):
            reason = f"You named it here, so it is not called {quoted(theirs.name)}."
            self._outcome.note(str(ours), "kept", reason)
        elif ours.name:
            reason = f"The source calls it {quoted(theirs.name)}. Choose with `manifold name`."
            self._outcome.clash(str(ours), "name", reason)
        else:
            try:
                refs.set_name(self._storage, ours, theirs.name)
            except (Conflict, InvalidInput) as problem:
                self._outcome.clash(str(ours), "name", f"It is stored without its name. {problem}")
            else:
                self._changed.add(ours.id)
                return True
        return False


def _draft(theirs: PortableState) -> StateDraft:
    arrays = {name: unpack_array(data) for name, data in theirs.arrays.items()}
    payload = Payload(
        tensors.as_matrix(arrays["tensor"]),
        theirs.origin,
        theirs.source_model,
        theirs.metadata,
        positions=arrays.get("positions"),
        logits=arrays.get("logits"),
        logit_positions=arrays.get("logit_positions"),
        token_ids=arrays.get("token_ids"),
        text=theirs.text,
    )
    return StateDraft(
        payload,
        *(theirs.layer, theirs.policy, theirs.created_at, theirs.site, theirs.request_id),
        *(theirs.session, theirs.tier, theirs.truncated, theirs.source),
    )


def _label(theirs: PortableState) -> str:
    return short_label(theirs.id, theirs.name)
