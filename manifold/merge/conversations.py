"""Store a bundle's conversations, and later their tokens and recalls, inside a write."""

from collections.abc import Iterable
from itertools import groupby, zip_longest

from manifold.errors import Conflict
from manifold.ingest import erased, erased_turns
from manifold.lineage import edge_sync
from manifold.merge.matching import Matcher, spellings, unknown
from manifold.merge.records import (
    Bundle,
    Outcome,
    PortableConversation,
    PortableTurn,
    TurnDetails,
)
from manifold.schemas.exchanges import AWAITED
from manifold.schemas.scopes import Viewer
from manifold.schemas.turns import TurnDraft
from manifold.storage import Storage, conversations, pending_scrubs
from manifold.storage.catalog.erasures import Reach
from manifold.storage.catalog.portable import Portable
from manifold.storage.catalog.turns import TurnRow
from manifold.storage.conversations import NewName
from manifold.storage.token_trees import TOKEN_BYTES
from manifold.validation import counted, quoted

_FILLABLE = ("id", "time", "parent", "tokenizer")


def store(storage: Storage, bundle: Bundle, outcome: Outcome) -> None:
    """Store the turns that the store lacks, and say which of them are still owed their details."""
    writer = _Writer(storage, bundle.keys, outcome)
    for theirs in bundle.conversations:
        writer.merge(theirs)
    writer.finish()


def store_details(storage: Storage, turns: list[TurnDetails], keys: dict[int, int]) -> None:
    """Store turns' recalls, and their tokens unless an erasure has come in between."""
    rows, replies = Portable(storage.db), []
    for theirs in turns:
        for ours in storage.turns.by_keys([keys.get(theirs.key, 0)]):
            tokens = theirs.tokens
            if tokens and ours.token_root is None and _may_have(storage, ours, tokens):
                root = storage.turns.chunks.put(tokens)
                rows.set_tokens(ours.key, root, len(tokens) // TOKEN_BYTES)
            if theirs.recalls:
                recalls = (row._replace(source=keys.get(row.source, 0)) for row in theirs.recalls)
                rows.fill_recalls(ours.key, recalls)
                replies.append(ours.reply or ours.key)
    edge_sync.relink_replies(storage, replies)


def _may_have(storage: Storage, turn: TurnRow, tokens: bytes) -> bool:
    """Return whether tokens spell no erased words. A recorded reply's are only its own."""
    erasures = storage.erasures
    if not erasures.exist():
        return True
    if erasures.among([turn.key]) or erasures.barred_digests([erased.tokens_digest(tokens)], None):
        return False
    requests = storage.turns.requests(turn.reply or 0)
    return not any(map(erasures.reach, requests)) or _is_recorded_reply(storage, turn)


def _is_recorded_reply(storage: Storage, turn: TurnRow) -> bool:
    prompts = storage.erasures.recorded_prompts([turn.reply or 0])
    return turn.key not in prompts and storage.exchanges.of_turn(turn.key) is not None


class _Writer:
    """Stores the conversations of one bundle. `keys` leads from the source's turns to ours."""

    def __init__(self, storage: Storage, keys: dict[int, int], outcome: Outcome) -> None:
        self._storage = storage
        self._rows = Portable(storage.db)
        self._matcher = Matcher(storage)
        self._keys = dict(keys)
        self._outcome = outcome
        self._merged: list[PortableConversation] = []
        self._changed: list[int] = []
        self._new_requests: set[str] = set()

    def merge(self, theirs: PortableConversation) -> None:
        """Store what is new in a conversation, or say why not."""
        origin = theirs.origin and self._keys.get(theirs.origin)
        theirs = self._with_own_parent(theirs, origin)
        ours = self._matcher.stored(theirs, origin)
        old, new = theirs.turns[: len(ours)], theirs.turns[len(ours) :]
        self._map((turn.key, row.key) for turn, row in zip(old, ours, strict=True))
        if new and (forgotten := self._matcher.forgotten(theirs, len(ours))):
            self._skip_forgotten(theirs.name, new, forgotten)
            return
        known = self._rows.requests({row.reply or row.key for row in ours})
        requests = unknown(_requests(theirs.turns), set[str]().union(*known.values()))
        try:
            scope = self._scope_for(theirs, ours, origin)
            self._require_free_requests(theirs, requests, scope)
        except Conflict as clash:
            self._outcome.clash(theirs.name, "conversation", str(clash))
            self._outcome.held += requests
            return
        self._new_requests |= requests
        end = ours[-1] if ours and self._matcher.is_last(ours[-1]) else None
        if new:
            self._add_turns(theirs, ours, scope, origin, appending=end is not None)
        passes = {t.exchange.row.request for t in old if t.exchange and t.reply != t.key}
        for turn in new:
            self._link(turn, passes)
        for turn, row in zip(old, ours, strict=True):
            is_open = end is not None and row.conversation == end.conversation
            self._complete(turn, row, is_open=is_open)
        self._add_exchanges(theirs.turns)
        self._add_propositions(theirs.turns)
        self._merged.append(theirs)
        if any(turn.is_erased and row.text for turn, row in zip(old, ours, strict=False)):
            reason = "The source has erased some of its words. They stay until you erase them here."
            self._outcome.note(ours[0].conversation, "erased_in_source", reason)

    def finish(self) -> None:
        """Bring the lineage in step, and keep out what would spell erased words."""
        storage = self._storage
        if self._changed:
            edge_sync.resolve_branches(storage)
            edge_sync.relink_replies(
                storage, self._changed + storage.turns.following(self._changed)
            )
            edge_sync.join_forks(storage, storage.turns.with_parents())
        later = self._bar_later_requests() if storage.erasures.exist() else set()
        for theirs in self._merged:
            ours = storage.turns.by_keys([self._keys[turn.key] for turn in theirs.turns])
            recalls, is_later = self._rows.recall_counts(row.key for row in ours), False
            for turn, row in zip(theirs.turns, ours, strict=True):
                is_later |= row.key in later or row.reply in later
                lacks_tokens = turn.token_count and not row.token_count
                if turn.recalls > recalls.get(row.key, 0) or (
                    lacks_tokens and (not is_later or _is_recorded_reply(storage, row))
                ):
                    self._outcome.wanted.append(turn.key)

    def _map(self, pairs: Iterable[tuple[int, int]]) -> None:
        for theirs, ours in pairs:
            self._keys[theirs] = self._outcome.keys[theirs] = ours

    def _with_own_parent(
        self, theirs: PortableConversation, origin: int | None
    ) -> PortableConversation:
        """Respell a `parent` such as `chat#4`, since `chat` may have another name here."""
        (first, *rest), turns = theirs.turns, self._storage.turns
        if not (origin and first.branch and first.parent and "#" in first.parent):
            return theirs
        if first.branch.request != first.parent or not turns.by_keys([origin]):
            return theirs
        label = turns.label(origin)
        update = {"parent": label, "branch": first.branch._replace(request=label)}
        return theirs.model_copy(update={"turns": [first.model_copy(update=update), *rest]})

    # Whether it may come

    def _scope_for(
        self, theirs: PortableConversation, ours: list[TurnRow], origin: int | None
    ) -> str | None:
        """Return the scope that its new turns get. Raises Conflict if that would be a guess."""
        if theirs.origin and origin is None and not ours:
            raise Conflict("It branches from a turn that did not come, and comes after that does.")
        if not (joined := ours[-1].key if ours else origin):
            return theirs.scope
        scope = next(iter(self._storage.erasures.scopes_of([joined])))
        # A request shows that this is the very conversation which was assigned to a scope here.
        is_assigned = theirs.scope is None and (
            len(ours) in (0, len(theirs.turns)) or _requests(theirs.turns[: len(ours)])
        )
        if scope == theirs.scope or is_assigned:
            return scope
        here, there = (quoted(each) if each else "none" for each in (scope, theirs.scope))
        raise Conflict(
            f"Its scope is {there} in the source and {here} here, so nothing new in it came. Give "
            "it the same in both with `manifold scope`, and merge again."
        )

    def _require_free_requests(
        self, theirs: PortableConversation, requests: set[str], scope: str | None
    ) -> None:
        """Raise Conflict if a new request id would bind a turn to another turn's States."""
        storage = self._storage
        if not requests:
            return
        others = [turn for turn, _ in storage.turns.replies_for_requests(requests)]
        captured = [state.id for each in requests for state in storage.turns.captured_states(each)]
        taken = set(storage.conversations.scopes_of(others).values())
        taken |= storage.conversations.marks([*requests, *captured]) - {None, scope}
        if taken.difference(theirs.shares_requests_with):
            holder = storage.turns.label(others[0]) if others else "a State of another scope"
            raise Conflict(
                f"It has a request id that here belongs to {holder}, so its new turns and their "
                "States did not come. Keep the two in separate stores."
            )

    def _skip_forgotten(
        self, name: str, turns: list[PortableTurn], forgotten: dict[int, int]
    ) -> None:
        """Leave turns out, but let their branches and their States know what they read."""
        key, is_erased = 0, False
        for turn in turns:
            key = forgotten.get(turn.key, key)
            self._map([(turn.key, key)])
            is_erased = is_erased or bool(self._storage.erasures.among([key]))
            if is_erased:
                erased.bar(self._storage, turn.requests, Reach.PROMPT)
        self._outcome.note(name, "forgotten", "It was forgotten here, and stays out.")

    # Turns

    def _add_turns(
        self,
        theirs: PortableConversation,
        ours: list[TurnRow],
        scope: str | None,
        origin: int | None,
        *,
        appending: bool,
    ) -> None:
        """Store the turns after `ours`: at their end, as a branch, or as a new conversation."""
        storage, new = self._storage, theirs.turns[len(ours) :]
        if appending:
            (name, label), start = NewName(ours[-1].conversation, None), ours[-1].position + 1
        else:
            (name, label), start = self._name_for(theirs, ours, scope), 0
            origin = ours[-1].key if ours else origin
        blank = self._erased_positions(theirs, ours, name, scope)
        for position, turn in enumerate(new, start):
            is_blank = len(ours) + position - start in blank
            key = storage.turns.put(name, position, _draft(turn, "" if is_blank else turn.text))
            self._map([(turn.key, key)])
            sampling = turn.sampling
            if is_blank:
                digests = [
                    erased.text_digest(turn.text),
                    erased.place_digest(name, position, turn.text),
                ]
                erased.mark_left_out(storage, {key: digests})
                erased.bar(storage, turn.requests, Reach.WORDS)
                sampling = sampling and sampling.model_copy(update={"stop": None, "forced": None})
            elif turn.is_erased:
                storage.erasures.mark_turns([key])
            if sampling or turn.finish:
                storage.turns.set_sampling(key, sampling, turn.finish)
        if start == 0:
            storage.conversations.add(name, self._keys[new[0].key], scope, label)
            if origin and storage.turns.by_keys([origin]):
                storage.conversations.set_origin(name, origin)
            elif origin is not None:
                self._rows.set_missing_origin(name, origin)
            self._outcome.counts["conversations"] += 1
        storage.experiments.mark({}, [self._keys[turn.key] for turn in new if turn.is_experiment])
        self._outcome.counts["turns"] += len(new)
        if blank:
            reason = f"Words that were erased here are left out of {counted(len(blank), 'turn')}."
            self._outcome.note(name, "erased", reason)

    def _name_for(
        self, theirs: PortableConversation, ours: list[TurnRow], scope: str | None
    ) -> NewName:
        """Keep a new conversation's name if it is free, and else choose one as the gateway does."""
        storage, label = self._storage, theirs.label or theirs.name
        chosen = conversations.new_name(storage, ours[-1].conversation if ours else label, scope)
        if ours:
            reason = (
                f"It went on in both stores after {storage.turns.label(ours[-1].key)}, so the "
                f"source's later turns are the branch {quoted(chosen.name)}."
            )
            self._outcome.note(theirs.name, "branched", reason)
        elif theirs.label and not (
            storage.turns.at(theirs.name, 0) or storage.conversations.known_as(label, Viewer(scope))
        ):
            return NewName(theirs.name, theirs.label)
        elif chosen.name != theirs.name:
            reason = f"Another conversation has its name here, so it is {quoted(chosen.name)}."
            self._outcome.note(theirs.name, "renamed", reason)
        return chosen

    def _link(self, turn: PortableTurn, earlier: set[str]) -> None:
        """Give a new turn its place among the replies, its parent, and all but `earlier` passes."""
        key = self._keys[turn.key]
        self._set_order(turn)
        self._pin_branch(turn)
        self._rows.set_requests(key, [each for each in turn.requests if each not in earlier])
        if turn.reply == turn.key:
            self._changed.append(key)

    def _complete(self, turn: PortableTurn, row: TurnRow, *, is_open: bool) -> None:
        """Give a stored turn what the source has learnt of it since.

        It `is_open` if its conversation had nothing here but the source's turns.
        """
        storage, reply = self._storage, self._keys.get(turn.reply or 0)
        if exchange := storage.exchanges.of_turn(row.key):
            request = turn.exchange.row.request if turn.exchange else exchange.request
            if _is_fuller(request, exchange.request):
                storage.exchanges.rename_request(exchange.request, request)
                storage.receipts.rename_request(exchange.request, request)
                edge_sync.relink_mounts(storage, [request])
                self._changed.append(exchange.turn)
            if is_open and reply and row.reply == row.key != reply:  # A further pass has come.
                storage.turns.replace_reply(row.key, reply)
            return
        had = storage.turns.requests(row.key)
        requests = [
            new if old is None or (new and _is_fuller(new, old)) else old
            for old, new in zip_longest(had, turn.requests)
        ]
        if any(getattr(row, each) is None and getattr(turn, each) for each in _FILLABLE):
            storage.turns.put(row.conversation, row.position, _draft(turn, row.text))
        if gains_parent := row.parent is None and turn.parent:
            self._pin_branch(turn)
        if requests != had:
            self._rows.set_requests(row.key, requests)
            if storage.erasures.digests_of([row.key]):
                erased.bar(storage, requests, Reach.WORDS)
        if (requests and not had) or (is_open and row.reply is None and reply):
            self._set_order(turn)
        if reply and (gains_parent or requests != had):
            self._changed.append(reply)

    def _set_order(self, turn: PortableTurn) -> None:
        keys = self._keys
        previous = turn.previous and keys.get(turn.previous, 0)
        self._storage.turns.set_order(keys[turn.key], keys.get(turn.reply or 0), previous)

    def _pin_branch(self, turn: PortableTurn) -> None:
        if turn.branch:
            key, (request, state, is_named) = self._keys[turn.key], turn.branch
            self._storage.turns.resolve_branch(key, request, state)
            if is_named:
                self._storage.turns.mark_branch_named(key)

    def _add_exchanges(self, turns: list[PortableTurn]) -> None:
        exchanges = self._storage.exchanges
        for turn in turns:
            if turn.exchange and not exchanges.by_id(turn.exchange.row.id):
                self._rows.put_exchange(turn.exchange.rekeyed(lambda key: self._keys.get(key, 0)))
                if turn.resumed:
                    self._storage.checkpoints.put_receipt(self._keys[turn.key], turn.resumed)

    def _add_propositions(self, turns: list[PortableTurn]) -> None:
        """Store imported propositions, unless the turn has its own. All others are extracted."""
        storage = self._storage
        for turn in turns:
            keys = [self._keys[turn.key]]
            if turn.imported is None or self._rows.imported(keys) or storage.erasures.among(keys):
                continue
            storage.text_index.put(keys[0], turn.imported, "", 0)
            storage.text_index.mark_imported(keys[0])
            storage.text_index.queue(keys)

    # Erased words

    def _erased_positions(
        self, theirs: PortableConversation, ours: list[TurnRow], name: str, scope: str | None
    ) -> set[int]:
        """Find the new turns that repeat erased ones, as an ingest and a recording would."""
        storage, turns = self._storage, theirs.turns
        if not storage.erasures.exist():
            return set()
        drafts = [
            TurnDraft(0, name, t.speaker, t.text, request_ids=tuple(t.requests), scope=scope)
            for t in turns
        ]
        runs = [list(run) for _, run in groupby(range(len(turns)), lambda at: turns[at].reply)]
        stored = [row._replace(position=at) for at, row in enumerate(ours)]
        found = erased_turns.find(
            storage, name, stored, drafts, [range(run[0], run[-1] + 1) for run in runs]
        )
        if any(turn.exchange for turn in turns):
            sent = {at: erased.text_digest(t.text) for at, t in enumerate(turns) if not t.exchange}
            equal = erased.barred_indexes(storage, sent, Viewer(scope))
            found |= erased.passages(turns, equal, pairs_count=True)
        gone = set[int]()  # Among the source's turns. A reply that extends one begins with it.
        for at, turn in enumerate(turns):
            extends = turn.exchange and turn.exchange.prompt and turn.exchange.prompt.extends
            if extends and (
                extends in gone or storage.erasures.digests_of([self._keys.get(extends, 0)])
            ):
                found.add(at)
            if at in found:
                gone.add(turn.key)
        return {at for at in found if at >= len(ours) and turns[at].text}

    def _bar_later_requests(self) -> set[int]:
        """Keep out the traces of new requests that read erased words. Returns all such replies."""
        storage = self._storage
        turns, requests = self._rows.erased_here()
        replies = [*turns, *(turn.reply for turn in storage.turns.by_keys(turns) if turn.reply)]
        later, later_requests = erased.later_replies(storage, replies, requests)
        erased.bar(storage, affected := later_requests & self._new_requests, Reach.PROMPT)
        if states := erased.barred_states(storage, affected):
            pending_scrubs.mark(storage, erased.remove(storage, states))
        for state in states:
            self._outcome.note(
                str(state), "erased", "It held words that were erased here, and went."
            )
        return later


def _draft(turn: PortableTurn, text: str) -> TurnDraft:
    return TurnDraft(0, "", turn.speaker, text, **{each: getattr(turn, each) for each in _FILLABLE})


def _requests(turns: Iterable[PortableTurn]) -> list[str]:
    return [request for turn in turns for request in turn.requests]


def _is_fuller(new: str, old: str) -> bool:
    """Return whether a request id is the one that a deposit has since given to `old`."""
    return new != old and not new.endswith(AWAITED) and old in spellings([new])
