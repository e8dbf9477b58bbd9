"""Decide how much of a request a checkpoint can stand for, without changing any result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from manifold.codecs import segments
from manifold.codecs.segments import Header, Identity, Segment
from manifold.engines import memory_trace
from manifold.engines.protocol import CacheUse
from manifold.engines.torch import chat_template
from manifold.engines.torch.cache_layout import CacheLayout
from manifold.engines.torch.capture_hooks import covers
from manifold.engines.torch.decoder import Decoder
from manifold.engines.torch.identity import Identifier
from manifold.engines.torch.requests import JobPlan, TokenizedRequest
from manifold.errors import Incompatible, InvalidInput
from manifold.schemas.tensors import Array

_MISMATCHES = {
    "dtype": "it was made in another dtype",
    "weights": "it was made with other weights",
    "mounts": "it was made under other prefixes or adapters",
    "long_rope": "the model rotates keys differently in a prompt of this length",
}


class Limit(NamedTuple):
    """How many of a prompt's first tokens may be skipped, and why no more."""

    tokens: int
    reason: str


@dataclass(frozen=True, slots=True)
class Resumption:
    """The segments that stand for a request's first tokens, and any segment to record next."""

    layout: CacheLayout | None
    """None if there is nothing to load or to record."""
    chain: list[Segment]
    use: CacheUse
    draft: Header | None


class Match(NamedTuple):
    """The part of a checkpoint that fits a prompt."""

    chain: list[Segment]
    tokens: int
    reason: str | None

    def use(self, total: int) -> CacheUse:
        if not self.chain:
            return CacheUse("replay", 0, total, self.reason)
        kind: Literal["compact", "checkpoint"]
        kind = "compact" if self.chain[0].header.compaction else "checkpoint"
        return CacheUse(kind, self.tokens, total - self.tokens, self.reason)


class Resumer:
    """Fits checkpoints to one model's requests."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.identifier = Identifier(decoder)

    @cached_property
    def layout(self) -> CacheLayout:
        return CacheLayout(self._decoder)

    def of_request(
        self, plan: JobPlan, request: TokenizedRequest, contents: Sequence[segments.Content]
    ) -> Resumption:
        """Plan a request that generates or captures."""
        ids = request.input_ids
        identity, written = self.identifier.of(plan, len(ids)), min(_mount_limits(plan, request))
        chain = parse(contents)
        needed = _capture_limits(plan, request, chain, self._decoder)
        found = self.match(chain, request, identity, min([written, *needed]))
        end = min(request.lasting, written.tokens)
        # A pass that ends before the switch would rotate its keys the other way.
        is_same = not identity.long_rope or end > (self._decoder.rope_switch or 0)
        has_draft = is_same and end > max(found.tokens, request.placeholders.stop)
        draft = self.header(found, ids, end, identity) if has_draft else None
        layout = self.layout if found.chain or draft else None
        return Resumption(layout, found.chain, found.use(len(ids)), draft)

    def match(
        self,
        chain: Sequence[Segment | None],
        request: TokenizedRequest,
        identity: Identity,
        limit: Limit,
    ) -> Match:
        """Find the longest start of a prompt to which a chain can be cut, up to a limit.

        Raises Incompatible if that is less than what a compact segment stands for.
        """
        ends, reason = _fitting(chain, np.array(request.input_ids), identity)
        if max(ends, default=0) > limit.tokens:
            reason = limit.reason
        own, end = [each for each in chain[: len(ends)] if each], 0
        while own:
            end = min(ends[len(own) - 1], limit.tokens)
            # A prefix's rows are written in one pass.
            is_useful = end > own[-1].header.start and end >= request.placeholders.stop
            if is_useful and self.layout.can_cut(own, end):
                break
            own, end, reason = own[:-1], 0, reason or "it lacks rows that the model needs"
        compaction = next((each.header.compaction for each in chain if each), None)
        if compaction and end < compaction.tokens:
            raise Incompatible(
                f"The compact checkpoint cannot be used, since {reason}. It needs the model, "
                "system prompt and tools that it was made with, and no prefix. Or resume from its "
                "turn, which is exact."
            )
        return Match(own, end, reason)

    def header(self, found: Match, ids: list[int], end: int, identity: Identity) -> Header:
        """Describe the segment from the end of a match to token `end`."""
        return Header(
            model=self._decoder.card.model,
            identity=identity,
            start=found.tokens,
            end=end,
            past=segments.digest(ids[: found.tokens]),
            kept_rows=self.layout.kept_rows,
            compaction=found.chain[0].header.compaction if found.chain else None,
        )


def parse(contents: Sequence[segments.Content]) -> list[Segment | None]:
    """Parse a job's segments. One that cannot be read is None."""

    def parsed(content: segments.Content) -> Segment | None:
        try:
            return segments.decode(content)
        except InvalidInput:
            return None

    return list(map(parsed, contents))


def _fitting(
    chain: Sequence[Segment | None], ids: Array, identity: Identity
) -> tuple[list[int], str | None]:
    """Return up to which token each of the first segments fits a prompt, and why no further."""
    ends: list[int] = []
    for segment in chain:
        if segment is None or chain[0] is None:
            return ends, "a segment of it cannot be read"
        header, before = segment.header, ends[-1] if ends else 0
        for field, reason in _MISMATCHES.items():
            if getattr(header.identity, field) != getattr(identity, field):
                return ends, reason
        if header.start > before or header.past != segments.digest(ids[: header.start]):
            break
        if header.compaction != chain[0].header.compaction:
            return ends, "its segments are not of one chain"
        own = segment.tensors["tokens"]
        ends.append(header.start + chat_template.shared_length(own, ids[header.start :]))
    if not chain or (len(ends) == len(chain) and ends[-1] == header.end):
        return ends, None
    return ends, f"the prompt differs from it after {max(ends, default=0):,} tokens"


def _mount_limits(plan: JobPlan, request: TokenizedRequest) -> Iterator[Limit]:
    """Yield the first token that each mount writes, of those that `Identity.mounts` leaves out."""
    last = len(request.input_ids) - 1
    yield Limit(last, "the prompt's last token is always read")
    for mount, run in zip(plan.mounts, request.runs, strict=True):
        if mount.follows is not None:
            yield Limit(run.start, "a mount writes over tokens that it holds")
        elif (earliest := min(mount.row_at, default=0)) < 0:
            yield Limit(request.columns(0)[earliest], "a mount writes over tokens that it holds")


def _capture_limits(
    plan: JobPlan, request: TokenizedRequest, chain: Sequence[Segment | None], decoder: Decoder
) -> Iterator[Limit]:
    """Yield the first token whose row each capture needs."""
    trace = len(plan.captures) - 1 - plan.has_deposit if plan.memory else None
    for number, capture in enumerate(plan.captures):
        if capture.policy == "last" or not covers(capture, -1):
            continue
        first = request.first_position(capture)
        if plan.memory and number == trace:
            # Its tail has room to spare, which would reach back into the checkpoint.
            separators = chat_template.separators(decoder.tokenizer)
            first += memory_trace.first_token(plan.memory, request.pieces[first - 1 :], separators)
        elif capture.tail is not None and _is_extended(chain, request):
            continue
        yield Limit(request.columns(0)[min(first, 0)], "a capture needs rows of the history")


def _is_extended(chain: Sequence[Segment | None], request: TokenizedRequest) -> bool:
    """Return whether a prompt holds a checkpoint's last tokens, and so its messages are new."""
    if not chain or (last := chain[-1]) is None:
        return False
    own = request.input_ids[last.header.start : last.header.end]
    return bool(last.tensors["tokens"].tolist() == own)
