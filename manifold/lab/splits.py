"""Holding pairs out, so that no conversation, text or tensor is on both sides."""

import numbers
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import networkx as nx
import numpy as np

from manifold import validation
from manifold.derive.leakage_groups import LeakageGroups
from manifold.errors import InvalidInput, NotFound
from manifold.lab.pairs import Pair, group_name
from manifold.lab.readings import Reading, Readings
from manifold.schemas.names import name_key
from manifold.storage import Storage
from manifold.validation import counted

SplitUnit = Literal["conversation", "group", "session", "pair"]

HeldOut = float | Iterable[str | int]
"""A share of the pairs, a number of them, or the names of groups, conversations or sessions."""

_Read = dict[str, Reading]
_USUAL_SHARE = 0.2
_FEWEST_SESSIONS = 5


@dataclass(frozen=True)
class Part:
    pairs: list[Pair]
    groups: list[int]
    """For each pair, from 0. As far as is recorded, different groups are independent."""

    @property
    def group_count(self) -> int:
        return len(set(self.groups))


@dataclass(frozen=True)
class Split:
    training: Part
    held_out: Part
    unit: SplitUnit
    warnings: list[str]
    doubts: list[str]
    """Those of the warnings that say why the groups may not be independent."""


def split(
    storage: Storage,
    given: Sequence[Pair],
    held_out: HeldOut = _USUAL_SHARE,
    seed: int = 0,
    *,
    fewest_pairs: int,
    fewest_groups: int,
) -> Split:
    """Refused unless each part has the fewest pairs and groups. A share is raised to reach them."""
    readings = Readings(storage)
    read = {s.id: each for pair in given for s in pair[:2] if (each := readings.of(s))}
    pairs = _distinct(given, read)
    groups = _groups(storage, pairs, read)
    loose = {place: pair for place, pair in enumerate(pairs) if not _names(pair, read)}
    groups, whole = _by_session(groups, loose, seed, fewest_pairs, fewest_groups)
    unit = _unit(pairs, loose, whole)
    if isinstance(held_out, Iterable):
        held = _named(pairs, groups, read, held_out)
    else:
        held = _drawn(Counter(groups), held_out, seed, fewest_pairs, fewest_groups)
    training, tested = (_part(pairs, groups, each) for each in (set(groups) - held, held))

    warnings = []
    if repeats := len(given) - len(pairs):
        warnings.append(f"Left out {counted(repeats, 'pair')} with another's texts or values.")
    if any(
        len(p.pairs) < fewest_pairs or p.group_count < fewest_groups for p in (training, tested)
    ):
        raise InvalidInput(
            f"Too few pairs: {counted(len(pairs), 'pair')} in {counted(len(set(groups)), 'group')} "
            f"leave {len(training.pairs):,} in {training.group_count:,} to train on, and "
            f"{len(tested.pairs):,} in {tested.group_count:,} held out. Each part needs "
            f"{fewest_pairs} pairs in {fewest_groups} groups, and pairs that share a conversation, "
            f"{'a session, ' if whole else ''}a text or a tensor are one group. "
            f"{' '.join([*warnings, 'Add pairs'])} from other conversations, or hold out another "
            "share."
        )
    warnings += (doubts := _doubts(unit, loose, whole))
    if isinstance(held_out, numbers.Integral) and len(tested.pairs) != held_out:
        warnings.append(f"Whole groups came to {len(tested.pairs):,} pairs, not {held_out:,}.")
    return Split(training, tested, unit, warnings, doubts)


def _distinct(pairs: Sequence[Pair], read: _Read) -> list[Pair]:
    """A greeting that every conversation has would otherwise join them all into one group."""
    kept: dict[tuple[str, ...], Pair] = {}
    for pair in pairs:
        key = tuple(read[s.id].exchange if s.id in read else s.hash for s in pair[:2])
        kept.setdefault(key, pair)
    return list(kept.values())


def _groups(storage: Storage, pairs: Sequence[Pair], read: _Read) -> list[int]:
    states = [state for pair in pairs for state in pair[:2]]
    kin = LeakageGroups(storage, states).groups(by_conversation=True)
    joined: nx.utils.UnionFind[object] = nx.utils.UnionFind()
    for number, pair in enumerate(pairs):
        joined.union(number, *(kin[state.id] for state in pair[:2]))
        joined.union(number, *(("text", read[s.id].exchange) for s in pair[:2] if s.id in read))
        joined.union(number, *_names(pair, read))
        if pair.group:  # One that was typed twice may differ in case or spacing.
            joined.union(number, ("spelling", name_key(pair.group)))
    for reading in read.values():  # Also through the pairs that were left out.
        joined.union(*(("conversation", name) for name in reading.conversations))
    return _numbered([joined[number] for number in range(len(pairs))])


def _by_session(
    groups: list[int], loose: dict[int, Pair], seed: int, fewest_pairs: int, fewest_groups: int
) -> tuple[list[int], set[str]]:
    """The groups once sessions join the loose pairs, and the sessions that are kept whole.

    One label over a whole side would leave nothing to hold out, so each side is also tried alone.
    """
    for sides in (slice(2), slice(1), slice(1, 2)):
        ties = [(groups[place], s) for place, p in loose.items() for s in _sessions(p, sides)]
        joined: nx.utils.UnionFind[object] = nx.utils.UnionFind()
        for tie in ties:
            joined.union(*tie)
        sizes = Counter(merged := _numbered([joined[group] for group in groups]))
        held = _drawn(sizes, _USUAL_SHARE, seed, fewest_pairs, fewest_groups)
        rest = [size for group, size in sizes.items() if group not in held]
        can_train = len(rest) >= fewest_groups and sum(rest) >= fewest_pairs
        if ties and len(sizes) >= _FEWEST_SESSIONS and can_train:
            return merged, {session for _, session in ties}
    return groups, set()


def _sessions(pair: Pair, sides: slice = slice(2)) -> set[str]:
    return {state.session for state in [pair.source, pair.target][sides] if state.session}


def _unit(pairs: Sequence[Pair], loose: dict[int, Pair], whole: set[str]) -> SplitUnit:
    if loose:
        return "session" if all(_sessions(pair) & whole for pair in loose.values()) else "pair"
    return "group" if all(pair.group for pair in pairs) else "conversation"


def _doubts(unit: SplitUnit, loose: dict[int, Pair], whole: set[str]) -> list[str]:
    doubts = []
    if unit == "pair":
        doubts.append(
            "Some pairs have no conversation, so each of those was taken to be independent. If "
            "they are not, the scores flatter: give the pairs their groups."
        )
    if parted := sorted({s for pair in loose.values() for s in _sessions(pair)} - whole):
        doubts.append(
            f"Too few sessions to keep whole, so {counted(len(parted), 'session')} may be on both "
            f"sides of the split: {validation.quoted(', '.join(parted))}."
        )
    return doubts


def _names(pair: Pair, read: _Read) -> list[tuple[str, str]]:
    own = [read[s.id].conversations[0] if s.id in read else s.conversation for s in pair[:2]]
    named = [("group", pair.group), *(("conversation", name) for name in own)]
    return [(kind, name) for kind, name in named if name]


def _named(
    pairs: Sequence[Pair], groups: Sequence[int], read: _Read, names: Iterable[str | int]
) -> set[int]:
    known: dict[str, set[int]] = {}
    for pair, group in zip(pairs, groups, strict=True):
        for name in [name for _, name in _names(pair, read)] or _sessions(pair):
            known.setdefault(name, set()).add(group)
    held: set[int] = set()
    for name in map(group_name, [names] if isinstance(names, str) else names):
        if name not in known:
            raise NotFound(
                f"No pair is of a group, conversation or session called {validation.quoted(name)}. "
                "Name others to hold out, or give a share."
            )
        held |= known[name]
    return held


def _drawn(
    sizes: Counter[int], asked: float, seed: int, fewest_pairs: int, fewest_groups: int
) -> set[int]:
    """Whole groups at random: those that fit, and then the smallest until there are enough."""
    is_count = isinstance(asked, numbers.Integral) and not isinstance(asked, bool) and asked >= 1
    if not is_count and not (isinstance(asked, numbers.Real) and 0 < asked < 1):
        raise InvalidInput(
            f"{validation.quoted(asked)} cannot be held out. Give a share between 0 and 1, a whole "
            "number of pairs, or the names of groups."
        )
    wanted = asked if is_count else round(asked * sizes.total())
    order = np.random.default_rng(seed).permutation(len(sizes)).tolist()
    held, count = set(), 0
    for group in order:
        if count + sizes[group] <= wanted:
            held.add(group)
            count += sizes[group]
    for group in [] if is_count else sorted(order, key=sizes.__getitem__):
        if group not in held and (count < fewest_pairs or len(held) < fewest_groups):
            held.add(group)
            count += sizes[group]
    return held


def _part(pairs: Sequence[Pair], groups: Sequence[int], chosen: set[int]) -> Part:
    places = [place for place, group in enumerate(groups) if group in chosen]
    return Part([pairs[place] for place in places], _numbered([groups[p] for p in places]))


def _numbered(labels: Sequence[object]) -> list[int]:
    numbered: dict[object, int] = {}
    return [numbered.setdefault(label, len(numbered)) for label in labels]
