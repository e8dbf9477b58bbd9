"""Search a store for what remains of an erasure, by samples that were taken before it."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from manifold.codecs import u24
from manifold.errors import Damaged
from manifold.health import small_talk
from manifold.schemas.states import State
from manifold.storage import Storage, checkpoints, layout, scopes, scrubbing
from manifold.storage.byte_search import Needles
from manifold.storage.catalog.turns import TurnRow

Item = TypeVar("Item")

_NEEDLE_BYTES = 32
_MIN_DISTINCT_BYTES = 10
"""A needle with fewer distinct bytes, such as a run of zeros, would be found anywhere."""
_MIN_SENTENCE_BYTES = 24
_RUN_TOKENS = 8
_MIN_DISTINCT_TOKENS = 5
_NAMES_SHOWN = 8


class _Runs(NamedTuple):
    """Runs of one turn's tokens, as turns hold them and as traces do."""

    in_turns: set[bytes]
    in_traces: set[bytes]
    text: bytes


class OtherScopes(NamedTuple):
    """Tells what other users said themselves. Unscoped words may be the erased user's."""

    storage: Storage
    erased: set[str | None]
    """The scopes of the erased turns."""
    resent: Collection[int]
    """Turns that may be copies of those, whatever their scope."""

    def turns(self, keys: Iterable[int]) -> set[int]:
        scope_of = self.storage.conversations.scopes_of(keys)
        return {k for k in scope_of if self._are_others({scope_of[k]}) and k not in self.resent}

    def own(self, state: State) -> bool:
        return self._are_others(scopes.owners(self.storage, state))

    def _are_others(self, whose: set[str | None]) -> bool:
        return bool(self.erased and whose) and whose.isdisjoint({None, *self.erased})


class Samples:
    """Pieces of what is about to be erased, and the search for them afterwards."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._tensors: set[bytes] = set()
        self._equal_states: list[str] = []
        self._texts: set[str] = set()
        self._sentences: set[str] = set()
        self._statements: set[bytes] = set()
        """Those of the texts and sentences that are more than a question or a greeting."""
        self._runs: list[_Runs] = []

    def add_state(self, state: State) -> None:
        """Sample a State's text, and its values unless other States have them, which it notes."""
        storage = self._storage
        added = storage.labels.texts([state.id], added_only=True).values()
        self._texts.update(text.strip() for text in added if is_searchable(text))
        (location,) = storage.tensor_locations.by_seqs([storage.vector_ref(state).seq])
        if duplicates := storage.tensor_locations.duplicates(location):
            self._equal_states += [duplicate.id for duplicate in duplicates]
            return
        with suppress(Damaged):
            (vector,) = storage.vectors(storage.models.by_key(location.model), [location])
            high_halves = vector.view("<u2")[1::2]  # The form that the search cache stores.
            # Only the last row, as traces of prompts that begin alike have equal first rows.
            (tensor,) = storage.tensor_bytes([location])
            last_row = tensor[-len(tensor) // state.rows :]
            for data in (vector.tobytes(), high_halves.tobytes(), last_row):
                self._tensors.update(_pieces(data))

    def add_turn(self, turn: TurnRow, *, is_recorded_prompt: bool, is_greeting: bool) -> None:
        """Sample a turn's text, its sentences and its tokens."""
        text = turn.text.strip()
        if is_searchable(text):
            sentences = {
                sentence
                for sentence in small_talk.SENTENCE_END.split(text)
                if len(sentence.encode()) >= _MIN_SENTENCE_BYTES and is_searchable(sentence)
            }
            self._texts.add(text)
            self._sentences |= sentences
            if not is_greeting:
                said = (each for each in (text, *sentences) if not small_talk.is_small_talk(each))
                self._statements.update(map(str.encode, said))
        if turn.token_root is None or not turn.token_count:
            return
        chunks = self._storage.turns.chunks
        if is_recorded_prompt:  # Its own words lie between its history and the template's end.
            end = chunks.read_end(turn.token_root, len(turn.text) // 5 + _RUN_TOKENS)
            ids = u24.decode(end)[:-_RUN_TOKENS]
        else:
            ids = u24.decode(chunks.read(turn.token_root, turn.token_count))
        runs = [
            run
            for start in range(0, len(ids) - _RUN_TOKENS + 1, _RUN_TOKENS)
            if len(set(run := ids[start : start + _RUN_TOKENS])) >= _MIN_DISTINCT_TOKENS
        ]
        if runs:
            packed = {np.array(run, "<i4").tobytes() for run in runs}
            self._runs.append(_Runs(set(map(u24.encode, runs)), packed, text.encode()))

    def find(
        self, later_replies: Collection[int], equal_turns: Iterable[int], others: OtherScopes
    ) -> tuple[list[str], list[str]]:
        """Say what still holds the samples. Call it after the scrub.

        Args:
            later_replies: The replies that had the erased turns in their history.
            equal_turns: Turns that are already known to have an erased turn's text.
            others: Whose words are no remainder.

        Returns:
            The remains, and a note on any turns that only repeat a question or a greeting.
        """
        storage = self._storage
        with storage.read():
            texts = {text.encode() for text in self._texts}
            in_turns = Needles(map(str.encode, self._texts | self._sentences)).in_rows(
                storage.erasures.contents("turn")
            )
            in_chunks = Needles(run for runs in self._runs for run in runs.in_turns).in_rows(
                storage.erasures.contents("tokens")
            )
            held = set[bytes]().union(*in_turns.values(), *in_chunks.values())
            # A phrase that some turn happens to share proves nothing about another place.
            telling = self._texts | {each for each in self._sentences if each.encode() not in held}
            spellings = {spelling for text in telling for spelling in _spellings(text)}

            same = {*equal_turns, *(int(key) for key, own in in_turns.items() if own & texts)}
            quoting = self._quoting_turns(in_turns, later_replies) - same
            theirs = others.turns([*same, *map(int, in_turns)])
            repeats = self._repeats((same | quoting) - theirs, in_turns)
            # Turns that may keep a text explain its tokens too, and its bytes in the files.
            explained = set[bytes]().union(*(in_turns.get(key, ()) for key in theirs | repeats))
            asked_again = explained - self._statements
            runs = [each for each in self._runs if each.text not in asked_again]
            with_tokens = self._turns_with_tokens(in_chunks, runs) - same - quoting
            with_tokens -= others.turns(with_tokens)
            same, quoting = same - theirs - repeats, quoting - theirs - repeats
            repeating = self._states_of(repeats) - self._states_of(same | quoting)
            found = [
                *self._lines_on_states(Needles(spellings), runs, others, repeating),
                *self._turn_lines("Other turns hold the same text", same),
                *self._turn_lines("Later turns quote it", quoting),
                *self._turn_lines("Other turns hold its tokens", with_tokens),
                *self._lines_on_checkpoints(same | quoting | with_tokens),
                *self._lines_on_lab(Needles(spellings)),
            ]
            labels = short_list(sorted(repeats), storage.turns.label)
        in_files = self._tensors.union(
            *(_spellings(text) for text in telling if text.encode() not in explained),
            *(each.in_turns - held for each in self._runs),
        )
        found += self._lines_on_files(in_files, bool(found))
        return found, [f"The same question or greeting stays in: {labels}."] if repeats else []

    def _repeats(self, keys: set[int], in_turns: dict[int | str, set[bytes]]) -> set[int]:
        """Keep the turns that share only a question or a greeting with the erased ones."""
        return {
            turn.key
            for turn in self._storage.turns.by_keys(list(keys))
            if (
                self._statements.isdisjoint(in_turns[turn.key])
                if turn.key in in_turns
                else small_talk.is_small_talk(turn.text)
            )
        }

    def _states_of(self, turns: Iterable[int]) -> set[str]:
        found = self._storage.turns.states_of(turns)
        return {state for states in found.values() for _, state in states}

    def _quoting_turns(
        self, in_turns: dict[int | str, set[bytes]], later_replies: Collection[int]
    ) -> set[int]:
        """Return the later turns that repeat a sentence, unless an unrelated turn says it too."""
        turns = self._storage.turns.by_keys([int(key) for key in in_turns])
        later = {turn.key for turn in turns if turn.reply is None or turn.reply in later_replies}
        common = set[bytes]().union(*(own for key, own in in_turns.items() if key not in later))
        return {key for key in later if in_turns[key] - common}

    def _turns_with_tokens(
        self, in_chunks: dict[int | str, set[bytes]], sampled: list[_Runs]
    ) -> set[int]:
        """Return the turns that hold half or more of the runs of some erased turn's tokens."""
        held = set[bytes]().union(*in_chunks.values())
        samples = [runs.in_turns for runs in sampled if _holds_half(held, runs.in_turns)]
        if not samples:
            return set()
        wanted = set[bytes]().union(*samples)
        below = defaultdict(set[bytes], {int(key): own & wanted for key, own in in_chunks.items()})
        for key, children in sorted(self._storage.turns.chunks.branches().items()):
            below[key] = set().union(*(below[child] for child in children))  # Children are older.
        roots = [key for key, own in below.items() if any(_holds_half(own, s) for s in samples)]
        return set(self._storage.erasures.turns_with_token_roots(roots))

    def _turn_lines(self, finding: str, turns: Collection[int]) -> Iterator[str]:
        if turns:
            labels = short_list(sorted(turns), self._storage.turns.label)
            yield f"{finding}: {labels}. Erase their States or their conversations too."

    def _lines_on_checkpoints(self, turns: set[int]) -> Iterator[str]:
        rows = checkpoints.readers(self._storage, turns) if turns else []
        if named := [row.name or row.id[:8] for row in rows if not row.is_removed]:
            yield f"Checkpoints have read those turns: {short_list(named)}. They go with the turns."

    def _lines_on_states(
        self, words: Needles, sampled: list[_Runs], others: OtherScopes, repeating: set[str]
    ) -> Iterator[str]:
        storage = self._storage
        twins = storage.states.by_ids(list(dict.fromkeys(self._equal_states)))
        if equal := [each for each in twins if each.id not in repeating and not others.own(each)]:
            yield f"Other States have the same values: {short_list(equal)}. Erase those too."
        in_traces = Needles(run for runs in sampled for run in runs.in_traces).in_rows(
            storage.erasures.contents("trace")
        )
        seqs = {
            seq
            for seq, own in in_traces.items()
            if any(_holds_half(own, runs.in_traces) for runs in sampled)
        }
        seqs.update(words.in_rows(storage.erasures.contents("metadata")))
        holders = storage.states.by_seqs(sorted(map(int, seqs)))
        if states := [each for each in holders if not others.own(each)]:
            yield (
                f"Other States hold it in their token ids, text or metadata: {short_list(states)}. "
                "Erase those too."
            )

    def _lines_on_lab(self, words: Needles) -> Iterator[str]:
        for plan in words.in_rows(self._storage.erasures.contents("experiment")):
            yield (
                f"The experiment {str(plan)[:8]} holds the same text. Erase the States of its "
                "other runs that have it."
            )
        for artifact in words.in_rows(self._storage.erasures.contents("artifact")):
            kind, artifact_id = str(artifact).split()
            yield f"The {kind} {artifact_id[:8]} holds the same text. Remove it, and erase again."

    def _lines_on_files(self, needles: set[bytes], has_named_rows: bool) -> Iterator[str]:
        for path in scrubbing.files_containing(self._storage, needles):
            place = Path(path).relative_to(self._storage.root).parts[0]
            if place in (layout.TABLES, layout.TENSORS):
                yield f"{path} holds some of the same values, for a State that stays."
            elif place not in (layout.CATALOG, f"{layout.CATALOG}-wal"):
                yield f"{path} still holds some of its bytes. Delete that file if you can spare it."
            elif not has_named_rows:
                yield f"{path} still holds some of its bytes, perhaps in a name. Rename that."


def is_searchable(text: str) -> bool:
    """Return whether finding a text somewhere would be more than chance."""
    return len(set(text.strip().encode())) >= _MIN_DISTINCT_BYTES


def short_list(items: Sequence[Item], label: Callable[[Item], str] = str) -> str:
    """List the first few items, and count the rest."""
    more = f" and {len(items) - _NAMES_SHOWN:,} more" if len(items) > _NAMES_SHOWN else ""
    return ", ".join(map(label, items[:_NAMES_SHOWN])) + more


def _holds_half(held: set[bytes], sample: set[bytes]) -> bool:
    return 2 * len(held & sample) >= len(sample)


def _spellings(text: str) -> set[bytes]:
    """Return a text as it stands in a plain file, and in JSON with and without escapes."""
    escaped = (json.dumps(text, ensure_ascii=is_ascii)[1:-1] for is_ascii in (False, True))
    return {each.encode() for each in (text, *escaped)}


def _pieces(data: bytes) -> Iterator[bytes]:
    """Yield samples from the start, middle and end, since a file may hold the data in parts."""
    for start in {0, len(data) // 8 * 4, max(0, len(data) - _NEEDLE_BYTES)}:
        if len(set(piece := data[start : start + _NEEDLE_BYTES])) >= _MIN_DISTINCT_BYTES:
            yield piece
