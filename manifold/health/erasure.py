"""Erase a State or a conversation, with whatever else holds its words.

One commit takes the words and States out of the catalog. Then the files are scrubbed, and searched
for what remains. Each stage is safe to repeat, so an interrupted erasure is simply run again.
"""

import re
import shlex
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import get_args

from pydantic import ValidationError

from manifold import validation
from manifold.errors import Conflict, Damaged, InvalidInput, ManifoldError, NotFound, Unavailable
from manifold.health import remains, small_talk
from manifold.health.remains import short_list
from manifold.ingest import erased, erased_turns
from manifold.ingest.sources import SourceFile
from manifold.runs import erased_history, history, recording
from manifold.schemas import metadata, names
from manifold.schemas.erasure import Erasure
from manifold.schemas.exchanges import SpoolEntry
from manifold.schemas.scopes import Viewer
from manifold.schemas.states import Ref, State, ref_text
from manifold.schemas.where import Where
from manifold.storage import (
    Storage,
    checkpoints,
    conversations,
    layout,
    pending_scrubs,
    refs,
    scopes,
    scrubbing,
    spool,
)
from manifold.storage.byte_search import Needles
from manifold.storage.catalog.artifacts import ArtifactKind
from manifold.storage.catalog.checkpoints import CheckpointRow
from manifold.storage.catalog.erasures import Outline, Reach
from manifold.storage.catalog.states import Tombstone
from manifold.storage.catalog.turns import TurnRow
from manifold.validation import counted


def erase(storage: Storage, ref: Ref) -> Erasure:
    """Erase a State, even one that was removed earlier, or a turn, with its exchange's words."""
    _prepare(storage)
    eraser = _Eraser(storage)
    with storage.write():
        text = ref_text(ref)
        state = refs.lookup(storage, text) or _find_tombstone(storage, text)
        if state:
            eraser.erase_states([state])
        else:
            eraser.erase_exchange(_find_turn(storage, text))
    return eraser.finish(state.id if state else None)


def erase_many(storage: Storage, selection: Sequence[str] | None, where: Where) -> Erasure:
    """Erase the States of a selection in one commit, each as `erase` would."""
    _prepare(storage)
    pending_scrubs.scrub_marked(storage)  # After an interruption, the selection fits nothing.
    eraser = _Eraser(storage)
    with storage.write():
        states = conversations.select_to_remove(storage, selection, where, None)
        if not states:
            raise InvalidInput("The selection is empty. Give a ref, a pattern or a filter.")
        eraser.erase_states(states)
        marks = pending_scrubs.mark(storage, eraser.spaces)
    erasure = eraser.finish(None)
    for path in marks:
        path.unlink(missing_ok=True)
    return erasure


def erase_conversation(storage: Storage, label: str, viewer: Viewer | None) -> Erasure:
    """Erase every turn of a conversation, even a forgotten one, and its States.

    The branches that an export gave it are part of it, as its user saw them in one place.
    """
    _prepare(storage)
    eraser = _Eraser(storage)
    with storage.write():
        conversation, scope = conversations.find_to_remove(storage, label, viewer)
        family = storage.conversations.with_exported_branches(conversation)
        eraser.erase_conversations(family, scope)
        if exported := family[1:]:
            eraser.notes.append(f"Its export's branches went too: {short_list(exported)}.")
        if branches := _branches_with_words(storage, conversation, scope):
            eraser.notes.append(
                f"Its branches keep their own words: {', '.join(branches)}. Erase each by its name."
            )
    return eraser.finish(None)


def erase_scope(storage: Storage, scope: str) -> Erasure:
    """Erase every conversation of a scope, even the forgotten ones, and their States."""
    validation.label(scope, "A scope")
    _prepare(storage)
    eraser = _Eraser(storage)
    with storage.write():
        own = {row.name for row in storage.conversations.in_scope(scope)}
        own.update(name for name, whose in storage.erasures.forgotten_names() if whose == scope)
        marked = storage.states.by_ids(storage.conversations.marked_as(scope))
        imported = [state for state in marked if scopes.owners(storage, state) == {scope}]
        if not (own or imported):
            raise NotFound(
                f"The scope {validation.quoted(scope)} has no conversation. "
                "`manifold conversations` lists them."
            )
        eraser.erase_conversations(sorted(own), scope, imported)
    return eraser.finish(None)


def _branches_with_words(storage: Storage, conversation: str, scope: str | None) -> list[str]:
    """List the conversations that hold text, and split off from this one or under its name."""
    own = storage.conversations.get(conversation)
    branches = {
        row.name
        for row in storage.conversations.in_trees([own.tree] if own else [])
        if row.origin and conversation in storage.conversations.line(row.origin)
    }
    return [
        name
        for name in storage.turns.conversations()
        if (name in branches or re.fullmatch(rf"{re.escape(conversation)}~\d+", name))
        and storage.conversations.scope_of(name) == scope
        and any(turn.text for turn in storage.turns.of_conversation(name))
    ]


def _prepare(storage: Storage) -> None:
    """Make sure that the catalog shows all that there is to erase."""
    storage.db.require_sound()  # Damage could hide a row, which a repair would then bring back.
    _rewrite_spool(storage)


def _rewrite_spool(storage: Storage) -> None:
    with layout.disk_errors(storage.root):
        spool.rewrite_entries(storage.root, partial(_without_erased_words, storage))


def _without_erased_words(storage: Storage, data: bytes, is_refused: bool) -> bytes:
    """Store a waiting entry's words and rows, or take the erased ones from a refused entry."""
    try:
        entry = SpoolEntry.model_validate_json(data)
    except (ValidationError, ManifoldError):
        return data  # The search for remains names it, if it holds the words.
    if not is_refused:
        try:
            rows = [data for own in entry.deposits.values() for data in own]
            recording.record(storage, entry, [SourceFile("", "deposit", data) for data in rows])
            return entry.without_words().without_rows(entry.deposits).model_dump_json().encode()
        except (Damaged, Unavailable):
            raise
        except ManifoldError:
            pass  # The recorder will refuse it too.
    with storage.read():
        kept = [erased_history.without(e, erased_history.find(storage, e)) for e in entry.exchanges]
        barred = {request for request in entry.deposits if storage.erasures.reach(request)}
    barred.update(each.request_id for each in kept if each not in entry.exchanges)
    if not barred:
        return data
    cleared = entry.model_copy(update={"exchanges": kept}).without_rows(barred)
    return cleared.model_dump_json().encode()


def _turns_of(storage: Storage, state: State | Tombstone) -> list[int]:
    """Return a State's replies and their prompts, even if its model went before they came."""
    turns = storage.turns.bound_to([state.id])
    forms = names.request_id_forms(state.request_id) if state.request_id else ()
    for reply, request in storage.turns.replies_for_requests(forms):
        if all(
            each.request_id == state.request_id for each in storage.turns.captured_states(request)
        ):
            turns += [turn.key for turn in storage.turns.with_prompts(reply)]
    return turns


def _find_turn(storage: Storage, ref: str) -> TurnRow:
    """Find the turn that a ref means, unless it may be meant for another scope's conversation."""
    if storage.conversations.with_label(ref) or storage.turns.at(ref, 0):
        raise NotFound(
            f"No State is called {validation.quoted(ref)}. To erase that conversation, use "
            "`erase_conversation` or `manifold rm --conversation NAME --erase`."
        )
    turn = history.find_turn(storage, ref, None)
    if label := history.TURN_LABEL.fullmatch(ref):
        try:
            with suppress(NotFound):  # A transcript's id may look like a label.
                conversations.find_to_remove(storage, label[1], None)
        except Conflict as error:
            raise Conflict(
                f"Several scopes have a conversation {validation.quoted(label[1])}, so nothing was "
                "erased. Give the id of the reply or of its State."
            ) from error
    return turn


def _find_tombstone(storage: Storage, ref: str) -> Tombstone | None:
    found = storage.states.tombstones_by_ref(ref)
    if len(found) > 1:
        raise Conflict(
            f"That fits {len(found)} removed States: {short_list(found)}. Erase each by its id.",
            [each.id for each in found],
        )
    return found[0] if found else None


@dataclass
class _Eraser:
    """One erasure: `erase` inside a write, and `finish` after it."""

    storage: Storage
    conversations: list[str] = field(default_factory=list)
    turns: int = 0
    states: list[str] = field(default_factory=list)
    checkpoints: list[CheckpointRow] = field(default_factory=list)
    spaces: set[int] = field(default_factory=set)
    later_replies: set[int] = field(default_factory=set)
    recalled_by: list[int] = field(default_factory=list)
    """The replies that were given erased words as a memory, and still have their own."""
    equal_turns: list[TurnRow] = field(default_factory=list)
    """The turns that stay, though their text is that of an erased turn."""
    resent_turns: set[int] = field(default_factory=set)
    """The turns that a client sent as history, among those that may be copies."""
    scopes: set[str | None] = field(default_factory=set)
    """Those of the erased turns."""
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.samples = remains.Samples(self.storage)

    def erase_states(self, states: Sequence[State | Tombstone]) -> None:
        """Take States out of the catalog, with their replies and the prompts that led to those."""
        requests = list(dict.fromkeys(state.request_id for state in states if state.request_id))
        forms = {form for request in requests for form in names.request_id_forms(request)}
        forgotten = self.storage.erasures.forgotten()
        replies = {each.turn for each in forgotten if not forms.isdisjoint(each.requests)}
        self.erase(
            states=[state.id for state in states],
            turns=[turn for state in states for turn in _turns_of(self.storage, state)],
            forgotten=[each for each in forgotten if each.reply in replies],
            requests=requests,
            reach=Reach.WORDS,
        )

    def erase_exchange(self, turn: TurnRow) -> None:
        """Take a turn out of the catalog, with the rest of its exchange and all its States."""
        turns = self.storage.turns
        keys = [each.key for each in (turns.with_prompts(turn.reply) if turn.reply else [turn])]
        states = turns.bound_states(keys)
        self.erase(
            states=states,
            turns=[*keys, *turns.bound_to(states)],
            forgotten=[],
            requests=[],
            reach=Reach.EVERYTHING,
        )

    def erase_conversations(
        self, conversations: list[str], scope: str | None, imported: Sequence[State] = ()
    ) -> None:
        """Take all that a scope has, or has forgotten, under these names out of the catalog.

        `imported` are States of the scope that came without their conversation, and go too.
        """
        storage = self.storage
        stored = [name for name in conversations if storage.conversations.scope_of(name) == scope]
        turns = {key for name in stored for key in storage.conversations.turn_keys(name)}
        forgotten = storage.erasures.forgotten_of(conversations, scope)
        # What was forgotten under this name may since have been ingested under its right one.
        moved = {
            each.turn
            for each in forgotten
            if {turn for turn, _ in storage.turns.replies_for_requests(each.requests)} - turns
        }
        states = storage.turns.bound_states(sorted(turns))
        self.erase(
            states=[*states, *(state.id for state in imported)],
            turns=[*turns, *storage.turns.bound_to(states)],
            forgotten=[each for each in forgotten if each.reply not in moved],
            requests=[state.request_id for state in imported if state.request_id],
            reach=Reach.EVERYTHING,
        )
        self.conversations = conversations

    def erase(
        self,
        states: list[str],
        turns: Iterable[int],
        forgotten: list[Outline],
        requests: list[str],
        reach: Reach,
    ) -> None:
        """Take these States and turns out of the catalog, and whatever else spells the turns out.

        `reach` says how much else goes of the turns' requests, and of `requests`.
        """
        storage = self.storage
        keys = set(turns)
        keys.update(storage.exchanges.prompts.extending([*keys, *(o.turn for o in forgotten)]))
        rows = storage.turns.by_keys(sorted(keys))
        outlines = [*erased.outlines(storage, rows), *forgotten]
        self.scopes = storage.erasures.scopes_of(each.turn for each in outlines)
        copies = self._find_copies(outlines)
        outlines_with_copies = [*outlines, *erased.outlines(storage, copies)]
        own_requests = [*requests, *(request for each in outlines for request in each.requests)]
        # An erased exchange with an equal history may have been continued while this one stood.
        equal = storage.erasures.turns_with_digests(d for o in outlines for d in o.other_digests)
        self.later_replies, later_requests = erased.later_replies(
            storage, [*(o.reply or o.turn for o in outlines_with_copies), *equal], own_requests
        )
        erased.bar(storage, own_requests, reach)
        erased.bar(storage, later_requests, Reach.PROMPT)

        saved = storage.checkpoints.all()
        self._drop_later_tokens([*rows, *copies])
        self._erase_words([*rows, *copies], outlines_with_copies)
        storage.turns.chunks.delete_unused()
        self._erase_states(states, own_requests, later_requests, reach)
        self._erase_lab_copies([*rows, *copies], own_requests)
        self.turns = len(outlines_with_copies)
        self._find_recalling_replies(outlines_with_copies)
        self._erase_checkpoints(saved, outlines_with_copies, {*own_requests, *later_requests})
        if copies:
            labels = short_list([turn.key for turn in copies], storage.turns.label)
            self.notes.append(f"Copies that a client had sent as history went too: {labels}.")

    def finish(self, state: str | None) -> Erasure:
        """Scrub the store's files, search them, and report."""
        storage = self.storage
        _rewrite_spool(storage)
        scrubbing.scrub(storage, self.spaces)
        equal = [
            turn.key
            for turn in self.equal_turns
            if remains.is_searchable(turn.text) and not erased.is_system_prompt(turn)
        ]
        others = remains.OtherScopes(storage, self.scopes, self.resent_turns)
        found, repeats = self.samples.find(self.later_replies, equal, others)
        notes = [_backup_note(storage), *repeats, *self.notes]
        fitted = [kind for kind in get_args(ArtifactKind) if kind != "study"]
        if kinds := [kind for kind in fitted if storage.artifacts.all(kind)]:
            notes.append(f"Any {' or '.join(kinds)} that was made from it is unchanged.")
        return Erasure(
            state=state,
            conversations=self.conversations,
            scope=next(iter(self.scopes)) if len(self.scopes) == 1 else None,
            states=self.states,
            turns=self.turns,
            checkpoints=[row.id for row in self.checkpoints],
            recalled_by=list(map(storage.turns.label, self.recalled_by)),
            remains=found,
            notes=notes,
        )

    def _find_recalling_replies(self, outlines: list[Outline]) -> None:
        """Name the replies that these turns were recalled for, which may have repeated them."""
        storage = self.storage
        given = storage.turns.by_keys(storage.recalls.replies_given(o.turn for o in outlines))
        gone = storage.erasures.among(turn.key for turn in given)
        self.recalled_by = [turn.key for turn in given if turn.key not in gone]
        if self.recalled_by:
            replies = [turn.reply or turn.key for turn in given]
            self.later_replies |= erased.later_replies(storage, replies)[0]
            labels = short_list(self.recalled_by, storage.turns.label)
            self.notes.append(f"It was recalled for replies that keep their own words: {labels}.")

    def _erase_checkpoints(
        self, before: list[CheckpointRow], outlines: list[Outline], requests: set[str]
    ) -> None:
        """Remove the checkpoints that read these turns, a reply that recalled them, or a trace."""
        storage = self.storage
        if not before:
            return
        # A trace may have been removed since a checkpoint read it, so the tombstones count too.
        traces = {each.id for own in requests for each in storage.turns.captured_states(own)}
        traces.update(self.states)
        while made := set(storage.erasures.made_from(traces)) - traces:
            traces |= made
        turns = [*(each.turn for each in outlines), *self.recalled_by]
        checkpoints.remove_readers(storage, turns, mounted=traces)
        kept = {row.key for row in storage.checkpoints.all()}
        self.checkpoints = [row for row in before if row.key not in kept]
        if gone := [row.name or row.id[:8] for row in self.checkpoints]:
            self.notes.append(f"The checkpoints that had read it went too: {short_list(gone)}.")

    def _find_copies(self, outlines: list[Outline]) -> list[TurnRow]:
        """Return the turns that repeat these in a history that a client sent again.

        Every other turn with the same text is someone's own, and goes to `equal_turns`.
        """
        storage, own = self.storage, {each.turn for each in outlines}
        digests = {digest for digest, _ in storage.erasures.digests_of(own)}
        digests.update(each.text_digest for each in outlines if each.text_digest)
        texts = storage.erasures.contents("turn") if digests else ()
        equal = storage.turns.by_keys(
            [
                int(key)
                for key, text in texts
                if key not in own and erased.text_digest(text.decode()) in digests
            ]
        )
        bound = self._bound(turn.key for turn in equal)
        near = [turn for turn in equal if turn.key in bound]
        histories = list(erased.resent_histories(storage, near))
        self.resent_turns = resent = {turn.key for given in histories for turn in given}
        # A copy is of the erased turn only if that is an original, and no other original stays.
        originals = {each.text_digest for each in outlines if not each.is_resent}
        staying = {erased.text_digest(turn.text) for turn in near if turn.key not in resent}
        copies = []
        for given in histories:
            said = [erased.text_digest(turn.text) for turn in given]
            # A common reply, such as "Ok.", stays, but still shows whose neighbour a short turn is.
            suspects = {i for i, digest in enumerate(said) if digest in originals}
            found = erased.passages(given, suspects, pairs_count=True)
            copies += [given[i] for i in sorted(found) if said[i] not in staying]
        taken = {turn.key for turn in copies}
        self.equal_turns = [turn for turn in equal if turn.key not in taken]
        return copies

    def _bound(self, turns: Iterable[int]) -> set[int]:
        """Keep the turns whose scope this erasure binds. Unscoped words may be anyone's."""
        scope_of = self.storage.conversations.scopes_of(turns)
        return {key for key in scope_of if not self.scopes.isdisjoint((None, scope_of[key]))}

    def _drop_later_tokens(self, turns: list[TurnRow]) -> None:
        """Drop the tokens of later recorded prompts, and a transcript's that hold its history."""
        storage, own = self.storage, {turn.key for turn in turns}
        recorded = storage.erasures.recorded(self.later_replies)
        later = [t for reply in self.later_replies for t in storage.turns.with_prompts(reply)]
        for conversation in {turn.conversation for turn in [*turns, *later]}:
            later += [t for t in storage.turns.of_conversation(conversation) if t.reply is None]
        later = [turn for turn in later if turn.token_count and turn.key not in own]
        prompts = storage.erasures.recorded_prompts(recorded)
        dropped = [turn.key for turn in later if turn.key in prompts]
        if given := [turn for turn in later if turn.reply not in recorded]:
            history = erased_turns.ErasedTokens(map(storage.turns.tokens, turns))
            for turn in given:
                if history.are_in(turn.text, tokens := storage.turns.tokens(turn) or b""):
                    dropped.append(turn.key)
                    storage.erasures.add_digests([(erased.tokens_digest(tokens), turn.key)])
        storage.erasures.drop_tokens(dropped)
        if dropped:
            labels = short_list(sorted(dropped), storage.turns.label)
            self.notes.append(f"Later turns lost the tokens that spelled it out: {labels}.")

    def _erase_words(self, turns: list[TurnRow], outlines: list[Outline]) -> None:
        """Erase turns, and keep the hashes by which their words are known when they come again."""
        storage = self.storage
        prompts = storage.erasures.recorded_prompts(turn.reply for turn in turns if turn.reply)
        common = {turn.text.strip() for turn in self.equal_turns if erased.is_system_prompt(turn)}
        if common:
            self.notes.append("Other conversations have the same system prompt, and keep it.")
        greeted = small_talk.replies_to_greetings(turns)
        for turn in turns:
            if not (erased.is_system_prompt(turn) and turn.text.strip() in common):
                self.samples.add_turn(
                    turn, is_recorded_prompt=turn.key in prompts, is_greeting=turn.key in greeted
                )
        keys = {each.turn for each in outlines}
        if storage.erasures.among(keys) or len(keys) > len(turns):
            self.notes.append(
                "Some of its text was erased or forgotten before, so only whole copies of that in "
                "other turns could be searched for."
            )
        if turns:
            storage.erasures.erase_text([turn.key for turn in turns])
        storage.text_index.purge()  # Forgotten turns left their terms there too.
        storage.erasures.mark_turns(keys)
        digests = [
            (digest, each.turn)
            for each in outlines
            for digest in (each.text_digest, each.opening, *each.other_digests)
            if digest
        ]
        storage.erasures.add_digests(digests, erased_at=time.time())
        # What others say too, such as a suggested question, must not be kept from them.
        shared = storage.erasures.openings_in_use(each.opening for each in outlines if each.opening)
        shared += (
            (turn.key, erased.text_digest(turn.text))
            for turn in self.equal_turns
            if len(turn.text.encode()) >= erased.DISTINCTIVE_BYTES
        )
        bound = self._bound(key for key, _ in shared)
        storage.erasures.set_shared(keys, {digest for key, digest in shared if key in bound})

    def _erase_states(
        self, asked: list[str], own_requests: list[str], later_requests: set[str], reach: Reach
    ) -> None:
        """Erase the States that were asked for, and the traces that hold the erased words."""
        storage = self.storage
        captured = [s for request in own_requests for s in storage.turns.captured_states(request)]
        if reach == Reach.EVERYTHING:
            asked = list(dict.fromkeys([*asked, *(state.id for state in captured)]))
        going = erased.with_traces_made_from(storage, dict.fromkeys(asked, Reach.EVERYTHING))
        going += erased.barred_states(storage, later_requests)
        # A State that was removed earlier may have been such a trace, and its bytes linger.
        removed = [
            state.id
            for request in later_requests
            for state in storage.turns.captured_states(request)
            if not state.present
        ]
        exported = _ExportedCopies(storage)
        copies = {each.id for each in exported.of([*asked, *(state.id for state in going)])}
        copies.update(each.id for each in exported.of(removed) if each.rows > 1)
        going += erased.with_traces_made_from(
            storage, dict.fromkeys(sorted(copies), Reach.EVERYTHING)
        )
        by_id = {state.id: state for state in going}
        for state in by_id.values():
            self.samples.add_state(state)
        self.spaces = erased.remove(storage, list(by_id.values()))
        self.states = list(dict.fromkeys([*asked, *by_id]))
        storage.erasures.mark_states(asked)
        self.spaces.update(each.space for each in storage.states.tombstones([*asked, *removed]))

        others = [by_id[state_id] for state_id in self.states[len(asked) :]]
        kept = storage.states.by_ids(list(dict.fromkeys(state.id for state in captured)))
        made = storage.states.by_ids(storage.erasures.made_from(self.states))
        self.notes += _notes_on_states([s for s in others if s.id not in copies], kept, made)
        if gone := [state for state in others if state.id in copies]:
            self.notes.append(f"Its copies from an exported table went too: {short_list(gone)}.")
        if staying := exported.of(state.id for state in captured):
            storage.labels.remove_texts(state.id for state in staying)
            listed = short_list(staying)
            self.notes.append(f"Copies of its request's other States lost their text: {listed}.")
        self._drop_text_labels([*kept, *staying])

    def _drop_text_labels(self, states: list[State]) -> None:
        """Take text labels off a row's other layers, as any column of it may hold a sentence."""
        labels = self.storage.labels
        changes = {
            state_id: dict.fromkeys(own.keys() - metadata.without_words(own).keys())
            for state_id, own in labels.metadata(state.id for state in states).items()
        }
        if keys := sorted(set[str]().union(*changes.values())):
            labels.update(changes)
            listed = short_list(keys, validation.quoted)
            self.notes.append(f"Its request's other States lost their text labels: {listed}.")

    def _erase_lab_copies(self, turns: list[TurnRow], requests: list[str]) -> None:
        """Remove the studies and experiments' runs that keep their own copy of the words."""
        storage = self.storage
        captured = [s for request in requests for s in storage.turns.captured_states(request)]
        ids = Needles(state.encode() for state in {*self.states, *(each.id for each in captured)})
        for study in storage.artifacts.all("study"):
            with suppress(Damaged):
                if ids.in_rows([(study.id, storage.artifacts.content(study))]):
                    storage.artifacts.remove(study)
                    self.notes.append(f"The {study} held its words, and is removed.")
        forms = {form for request in requests for form in names.request_id_forms(request)}
        for plan in dict.fromkeys(storage.erasures.delete_trials(forms)):
            self.notes.append(
                f"The experiment {plan[:8]} lost the runs of the item that held its reply. Run it "
                "again to make them anew."
            )
        # A frozen plan cannot be edited, so it goes with the last turn that has one of its texts.
        texts = {turn.text for turn in turns if remains.is_searchable(turn.text)}
        texts -= {turn.text for turn in self.equal_turns}
        for plan in storage.erasures.delete_experiments_with(texts):
            self.notes.append(
                f"The experiment {plan[:8]} had its text in its plan, and is removed."
            )


class _ExportedCopies:
    """The States that came from an exported table, each with the text of its original."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._by_original = defaultdict[object, list[str]](list)
        rows = storage.erasures.contents("metadata")
        seqs = sorted(map(int, Needles([erased.ORIGINAL_KEY.encode()]).in_rows(rows)))
        ids = (state.id for state in storage.states.by_seqs(seqs))
        for state_id, own in storage.labels.metadata(ids).items():
            self._by_original[own.get(erased.ORIGINAL_KEY)].append(state_id)

    def of(self, originals: Iterable[str]) -> list[State]:
        """Return the stored copies of these States, and the copies of those."""
        found, new = set[str](), set(originals)
        while new := {copy for each in new for copy in self._by_original.get(each, ())} - found:
            found |= new
        return self._storage.states.by_ids(sorted(found))


def _notes_on_states(others: list[State], kept: list[State], made: list[State]) -> Iterator[str]:
    if others:
        yield (
            f"{counted(len(others), 'trace')} held rows or token ids of it, and went too: "
            f"{short_list(others)}."
        )
    if kept:
        yield f"Its request keeps {counted(len(kept), 'State')}: {short_list(kept)}."
    if made:
        yield f"What was derived or mapped from it to one row stays: {short_list(made)}."


def _backup_note(storage: Storage) -> str:
    urls = [remote.url for remote in storage.revisions.remotes()]
    note = "Any backup of it, and any file that it was ingested from, still holds a copy."
    cures = [f"`manifold prune {shlex.quote(url)} --keep N`" for url in urls]
    return f"{note} To take it out of a backup, run {short_list(cures)}." if urls else note
