"""Fit a request's captures and mounts to one prompt, and put its result in the protocol's terms."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from manifold_vllm import wire
from manifold_vllm.plan import Plan, Read, Report, Write
from manifold_vllm.token_text import TokenText, count_in_tail
from manifold_vllm.wire import BadRequest, Json


@dataclass(frozen=True)
class ServedModel:
    """What a request is checked against."""

    description: wire.Description
    text: TokenText
    context: int


class Order:
    """A request's captures and mounts, checked against the model.

    Attributes:
        rows: Each mount's rows, scaled and in the model's dtype.
    """

    def __init__(self, request: wire.Request, model: ServedModel) -> None:
        self.request, self.model = request, model
        blocks = model.description.blocks
        captured = [layer for capture in request.captures for layer in capture.layers]
        for layer in [*captured, *(mount.layer for mount in request.mounts)]:
            if not -1 <= layer < blocks:
                raise BadRequest(f"There is no layer {layer}. Choose from -1 to {blocks - 1}.")
        self.rows = [_scaled_rows(mount, model.description) for mount in request.mounts]
        self.warnings = [
            f"A mount before position 0 at the last layer, {mount.layer}, cannot change the "
            "reply, because no block reads it. Mount at an earlier layer."
            for mount in request.mounts
            if mount.layer == blocks - 1 and _precedes_reply(mount)
        ]


class PlannedPrompt:
    """One prompt with its plan. Raises BadRequest if the order does not fit it.

    Attributes:
        input_ids: The prompt with any placeholders.
        added: The indices of those placeholders.
        max_tokens: As many as were asked for, or as still fit.
    """

    def __init__(
        self, order: Order, prompt_ids: list[int], max_tokens: int, sequences: int
    ) -> None:
        self._order, self._text, self._prompt_ids = order, order.model.text, prompt_ids
        room = sum(mount.added_tokens for mount in order.request.mounts)
        if not 0 < len(prompt_ids) < order.model.context - room:
            raise BadRequest(
                f"The prompt has {len(prompt_ids):,} tokens and its prefix {room:,}. With the "
                f"reply they must fit in {order.model.context:,}, and the prompt cannot be empty."
            )
        self.input_ids, self.added = self._text.insert_placeholders(prompt_ids, room)
        self.max_tokens = min(max_tokens, order.model.context - len(self.input_ids))
        writes, reads = self._writes(), list(map(self._read, order.request.captures))
        touched = [min(write.indices) for write in writes] + [read.start for read in reads]
        self.plan = Plan(
            key=secrets.token_hex(16),
            sequences=sequences,
            writes=writes,
            reads=reads,
            skipped=(self.added.start, self.added.stop),
            cacheable=min(touched, default=order.model.context),
        )

    @property
    def most_bytes(self) -> int:
        """How much memory the captured rows can come to."""
        model = self._order.model.description
        rows = self.plan.sequences * sum(read.most_rows for read in self.plan.reads)
        return rows * model.width * model.torch_dtype.itemsize

    def result(self, index: int, reply: Sequence[int], report: Report) -> Json:
        """Return the result's entry for one choice."""
        captures = zip(self._order.request.captures, report.rows, strict=True)
        return {
            "index": index,
            "prompt_tokens": len(self._prompt_ids),
            "sampled": len(reply),
            "counts": report.counts,
            "captures": [self._captured(capture, rows, reply) for capture, rows in captures],
            "warnings": self._order.warnings,
        }

    @cached_property
    def _pieces(self) -> list[str]:
        return self._text.pieces(self._prompt_ids)

    def _index(self, position: int) -> int:
        own = len(self._prompt_ids) - 1 + position
        if own < 0:
            raise BadRequest(
                f"A mount is on position {position}, and the prompt starts at {position - own}. "
                "Choose a later position, or mount a prefix."
            )
        return own if own < self.added.start else own + len(self.added)

    def _writes(self) -> list[Write]:
        writes, free = [], self.added
        taken: set[int] = set()
        for mount, rows in zip(self._order.request.mounts, self._order.rows, strict=True):
            count = mount.rows.shape[0]
            if mount.added_tokens:
                indices, free = list(free[:count]), free[count:]
            elif mount.follows is not None:
                run = self._text.find_placeholders(self._pieces, mount.follows, count)
                indices = [at + len(self.added) for at in run]
                if taken.intersection(run):
                    raise BadRequest("Two mounts have the same placeholders. Give each its own.")
                taken.update(run)
            else:
                positions = mount.positions if isinstance(mount.positions, list) else range(count)
                indices = list(map(self._index, positions))
            goes_on = mount.positions == "all"
            writes.append(
                Write(
                    layer=mount.layer, mode=mount.mode, rows=rows, indices=indices, goes_on=goes_on
                )
            )
        return writes

    def _positions(self, capture: wire.Capture, sampled: int) -> range:
        """Return the positions that a capture covers, if the reply has so many tokens."""
        earlier = 1 if capture.span == "reply" else len(self._prompt_ids)
        if capture.tail is not None:
            earlier = count_in_tail(self._pieces, capture.tail)
        span = range(1 - earlier, 1 if capture.span == "prompt" else sampled)
        return {"first": span[:1], "last": span[-1:]}.get(capture.policy, span)

    def _read(self, capture: wire.Capture) -> Read:
        shortest, longest = self._positions(capture, 1), self._positions(capture, self.max_tokens)
        span = range(shortest.start, longest.stop)
        if capture.policy == "all":
            # With too many rows already, the result is null, and one row is the least to read.
            span = span[-1:] if _is_over(capture, shortest) else span[: capture.max_rows]
        return Read(
            layers=capture.layers,
            start=self._index(span[0]),
            stop=self._index(span[-1]) + 1,
            keep="all" if capture.policy == "first" else capture.policy,
        )

    def _captured(self, capture: wire.Capture, rows: bytes, reply: Sequence[int]) -> Json | None:
        model, positions = self._order.model.description, self._positions(capture, len(reply))
        dtype = model.dtype
        if capture.policy == "mean":
            positions, dtype = positions[:1], "float32"
        if _is_over(capture, positions):
            return None
        first = len(self._prompt_ids) - 1 + positions[0]
        shape = [len(positions), len(capture.layers), model.width]
        captured = {
            "rows": wire.encode_tensor(rows, dtype, shape),
            "positions": list(positions),
            "token_ids": [*self._prompt_ids, *reply][first : first + len(positions)],
        }
        if capture.tail is not None:
            captured["pieces"] = self._pieces[first:] + self._text.pieces(reply, is_reply=True)
        return captured


def _scaled_rows(mount: wire.Mount, model: wire.Description) -> bytes:
    if (width := mount.rows.shape[1]) != model.width:
        raise BadRequest(
            f"The mount is {width:,} wide, and {model.model} is {model.width:,}. Mount a State of "
            "this model."
        )
    rows = (mount.rows.decode().to(torch.float32) * mount.alpha).to(model.torch_dtype)
    if not rows.isfinite().all():
        raise BadRequest(
            f"The mount times alpha is not finite in {model.dtype}. Mount finite rows, or lower "
            "alpha."
        )
    return wire.to_bytes(rows)


def _precedes_reply(mount: wire.Mount) -> bool:
    if isinstance(mount.positions, list):
        return max(mount.positions) < 0
    return mount.positions == "prefix"


def _is_over(capture: wire.Capture, positions: range) -> bool:
    return capture.max_rows is not None and len(positions) > capture.max_rows
