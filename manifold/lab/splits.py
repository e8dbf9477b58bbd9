"""Split pairs into a training and a held-out part that share no conversation, text or tensor."""

import numbers
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from manifold import validation
from manifold.derive.leakage_groups import LeakageGroups, union_find
from manifold.errors import InvalidInput, NotFound
from manifold.lab.pairs import ContextReader, StatePair, TextContext, group_name
from manifold.schemas.names import name_key
from manifold.storage import Storage
from manifold.validation import counted

SplitUnit = Literal["conversation", "group", "session", "pair"]
"""What a split keeps whole."""

HeldOut = float | Iterable[str | int]
"""A share of the pairs, a number of them, or the names of groups, conversations or sessions."""

_Contexts = dict[str, TextContext]
"""By State id, for the States that have stored turns."""
_Unlabelled = dict[int, StatePair]
"""By index, the pairs that have neither a group nor a conversation."""

_DEFAULT_SHARE = 0.2
_MIN_SESSIONS = 5


@dataclass(frozen=True)
class SplitPart:
    """One side of a split."""

    pairs: list[StatePair]
    groups: list[int]
    """Each pair's group, from 0. As far as is recorded, different groups are independent."""

    @property
    def group_count(self) -> int:
        return len(set(self.groups))


@dataclass(frozen=True)
class Split:
    training: SplitPart
    held_out: SplitPart
    unit: SplitUnit
    warnings: list[str]
    leakage_warnings: list[str]
    """Those of the warnings that say why the groups may not be independent."""


def split(
    storage: Storage,
    given: Sequence[StatePair],
    held_out: HeldOut = _DEFAULT_SHARE,
    seed: int = 0,
    *,
    min_pairs: int,
    min_groups: int,
) -> Split:
    """Drop repeated pairs, group those that are not independent, and hold out whole groups.

    Raises InvalidInput unless each part has `min_pairs` pairs in `min_groups` groups. If
    `held_out` is a share, it is raised to reach them.
    """
    reader = ContextReader(storage)
    contexts = {
        state.id: context
        for pair in given
        for state in pair.states
        if (context := reader.context_of(state))
    }
    pairs = _drop_repeats(given, contexts)
    groups = _group(storage, pairs, contexts)
    unlabelled = {index: pair for index, pair in enumerate(pairs) if not _labels(pair, contexts)}
    groups, whole_sessions = _join_by_session(groups, unlabelled, seed, min_pairs, min_groups)
    unit = _unit(pairs, unlabelled, whole_sessions)
    if isinstance(held_out, Iterable):
        held = _named_groups(pairs, groups, contexts, held_out)
    else:
        held = _draw_groups(Counter(groups), held_out, seed, min_pairs, min_groups)
    training, test = _part(pairs, groups, set(groups) - held), _part(pairs, groups, held)

    warnings = []
    if repeats := len(given) - len(pairs):
        warnings.append(f"Left out {counted(repeats, 'pair')} with another's texts or values.")
    if any(
        len(part.pairs) < min_pairs or part.group_count < min_groups for part in (training, test)
    ):
        raise InvalidInput(
            f"Too few pairs: {counted(len(pairs), 'pair')} in {counted(len(set(groups)), 'group')} "
            f"leave {len(training.pairs):,} in {training.group_count:,} to train on, and "
            f"{len(test.pairs):,} in {test.group_count:,} held out. Each part needs "
            f"{min_pairs} pairs in {min_groups} groups, and pairs that share a conversation, "
            f"{'a session, ' if whole_sessions else ''}a text or a tensor are one group. "
            f"{' '.join([*warnings, 'Add pairs'])} from other conversations, or hold out another "
            "share."
        )
    leakage = _leakage_warnings(unit, unlabelled, whole_sessions)
    warnings += leakage
    if isinstance(held_out, numbers.Integral) and len(test.pairs) != held_out:
        warnings.append(f"Whole groups came to {len(test.pairs):,} pairs, not {held_out:,}.")
    return Split(training, test, unit, warnings, leakage)


def _drop_repeats(pairs: Sequence[StatePair], contexts: _Contexts) -> list[StatePair]:
    """Keep the first of pairs with the same texts or values.

    A greeting that every conversation has would otherwise join them all into one group.
    """
    kept: dict[tuple[str, ...], StatePair] = {}
    for pair in pairs:
        key = (contexts[s.id].exchange_hash if s.id in contexts else s.hash for s in pair.states)
        kept.setdefault(tuple(key), pair)
    return list(kept.values())


def _group(storage: Storage, pairs: Sequence[StatePair], contexts: _Contexts) -> list[int]:
    """Return each pair's group: those that share a leakage group, a text or a label are one."""
    states = [state for pair in pairs for state in pair.states]
    leakage_group = LeakageGroups(storage, states).groups(by_conversation=True)
    joined = union_find()
    for index, pair in enumerate(pairs):
        texts = [("text", contexts[s.id].exchange_hash) for s in pair.states if s.id in contexts]
        joined.union(index, *(leakage_group[state.id] for state in pair.states))
        joined.union(index, *texts, *_labels(pair, contexts))
        if pair.group:  # A label that was typed twice may differ in case or spacing.
            joined.union(index, ("spelling", name_key(pair.group)))
    for context in contexts.values():  # Branches also join through the pairs that were dropped.
        joined.union(*(("conversation", name) for name in context.conversations))
    return _renumber([joined[index] for index in range(len(pairs))])


def _labels(pair: StatePair, contexts: _Contexts) -> list[tuple[str, str]]:
    """Return the (kind, name) of a pair's listed group and of its States' conversations."""
    conversations = [
        contexts[state.id].conversations[0] if state.id in contexts else state.conversation
        for state in pair.states
    ]
    labels = [("group", pair.group), *(("conversation", name) for name in conversations)]
    return [(kind, name) for kind, name in labels if name]


def _join_by_session(
    groups: list[int], unlabelled: _Unlabelled, seed: int, min_pairs: int, min_groups: int
) -> tuple[list[int], set[str]]:
    """Join the unlabelled pairs by session, if that leaves enough groups for both parts.

    Returns the groups, and the sessions that they keep whole. One session over a whole side would
    leave nothing to hold out, so the sources' and the targets' sessions are also tried alone.
    """
    for sides in (slice(2), slice(1), slice(1, 2)):
        links = [
            (groups[index], session)
            for index, pair in unlabelled.items()
            for session in _sessions(pair, sides)
        ]
        joined = union_find()
        for link in links:
            joined.union(*link)
        merged = _renumber([joined[group] for group in groups])
        sizes = Counter(merged)
        held = _draw_groups(sizes, _DEFAULT_SHARE, seed, min_pairs, min_groups)
        rest = [size for group, size in sizes.items() if group not in held]
        can_train = len(rest) >= min_groups and sum(rest) >= min_pairs
        if links and len(sizes) >= _MIN_SESSIONS and can_train:
            return merged, {session for _, session in links}
    return groups, set()


def _sessions(pair: StatePair, sides: slice = slice(2)) -> set[str]:
    return {state.session for state in list(pair.states)[sides] if state.session}


def _unit(
    pairs: Sequence[StatePair], unlabelled: _Unlabelled, whole_sessions: set[str]
) -> SplitUnit:
    if not unlabelled:
        return "group" if all(pair.group for pair in pairs) else "conversation"
    is_by_session = all(_sessions(pair) & whole_sessions for pair in unlabelled.values())
    return "session" if is_by_session else "pair"


def _named_groups(
    pairs: Sequence[StatePair],
    groups: Sequence[int],
    contexts: _Contexts,
    names: Iterable[str | int],
) -> set[int]:
    """Return the groups that hold a pair of one of these groups, conversations or sessions."""
    groups_of: dict[str, set[int]] = {}
    for pair, group in zip(pairs, groups, strict=True):
        for name in [name for _, name in _labels(pair, contexts)] or _sessions(pair):
            groups_of.setdefault(name, set()).add(group)
    held: set[int] = set()
    for name in map(group_name, [names] if isinstance(names, str) else names):
        if name not in groups_of:
            raise NotFound(
                f"No pair is of a group, conversation or session called {validation.quoted(name)}. "
                "Name others to hold out, or give a share."
            )
        held |= groups_of[name]
    return held


def _draw_groups(
    sizes: Counter[int], amount: float, seed: int, min_pairs: int, min_groups: int
) -> set[int]:
    """Draw the groups that fit in `amount`, at random. A share is topped up with the smallest."""
    is_count = isinstance(amount, numbers.Integral) and not isinstance(amount, bool) and amount >= 1
    if not is_count and not (isinstance(amount, numbers.Real) and 0 < amount < 1):
        raise InvalidInput(
            f"{validation.quoted(amount)} cannot be held out. Give a share between 0 and 1, a "
            "whole number of pairs, or the names of groups."
        )
    wanted = amount if is_count else round(amount * sizes.total())
    order = np.random.default_rng(seed).permutation(len(sizes)).tolist()
    held, count = set(), 0
    for group in order:
        if count + sizes[group] <= wanted:
            held.add(group)
            count += sizes[group]
    if not is_count:
        for group in sorted(order, key=sizes.__getitem__):
            if group not in held and (count < min_pairs or len(held) < min_groups):
                held.add(group)
                count += sizes[group]
    return held


def _part(pairs: Sequence[StatePair], groups: Sequence[int], chosen: set[int]) -> SplitPart:
    indices = [index for index, group in enumerate(groups) if group in chosen]
    return SplitPart([pairs[i] for i in indices], _renumber([groups[i] for i in indices]))


def _leakage_warnings(
    unit: SplitUnit, unlabelled: _Unlabelled, whole_sessions: set[str]
) -> list[str]:
    warnings = []
    if unit == "pair":
        warnings.append(
            "Some pairs have no conversation, so each of those was taken to be independent. If "
            "they are not, the scores flatter: give the pairs their groups."
        )
    sessions = {session for pair in unlabelled.values() for session in _sessions(pair)}
    if divided := sorted(sessions - whole_sessions):
        warnings.append(
            f"Too few sessions to keep whole, so {counted(len(divided), 'session')} may be on both "
            f"sides of the split: {validation.quoted(', '.join(divided))}."
        )
    return warnings


def _renumber(labels: Sequence[object]) -> list[int]:
    """Replace labels by numbers from 0, in order of first appearance."""
    numbers_of: dict[object, int] = {}
    return [numbers_of.setdefault(label, len(numbers_of)) for label in labels]
