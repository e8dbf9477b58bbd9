"""One request's captures and mounts under the per-request protocol. Nothing here does I/O."""

import secrets
import time
from typing import NamedTuple

from manifold.codecs import content_parts, wire
from manifold.codecs.replies import ReplyAccumulator
from manifold.engines import memory_trace
from manifold.engines.deposit_encoding import DepositOrigin, encode_deposit
from manifold.engines.protocol import Job, ModelCard, MountCount, Write
from manifold.engines.vllm.client import Json
from manifold.errors import InvalidInput
from manifold.schemas import tensors
from manifold.schemas.base import validated

_NO_RESULT = (
    "The engine sent no rows or counts for this request. Check that it still speaks the "
    "per-request protocol, and that no proxy drops vllm_xargs or kv_transfer_params."
)


class ChoiceOutcome(NamedTuple):
    """What was captured and mounted in one choice. The fields are those of a `Completion`."""

    request_id: str
    """The id in its deposits. No other request has it, even if the client repeats its own."""
    counts: list[MountCount]
    warnings: list[str]
    sampled: int | None = None
    deposit: bytes | None = None
    memory_deposit: bytes | None = None


class Attachment:
    """Goes into a request with `add_to`, and finds its result with `take_from`.

    If the reply or its stream ends and `result` is still None, the caller fetches `result_path` and
    gives the answer to `take_result`. Then `outcome` tells of each choice.

    Args:
        description: The server's.
        card: The model that the deposits are to name.
        job: Its `capture`, `memory` and `writes` are attached. With `memory` it needs its prompt.
    """

    def __init__(self, description: wire.Description, card: ModelCard, job: Job) -> None:
        self._description = description
        self._card = card
        self._job = job
        self._created_at = time.time()
        captures = [] if job.capture is None else [job.capture.resolve(description.blocks)]
        if job.memory:
            captures.append(memory_trace.capture_for(job.memory, job.prompts, description.blocks))
        self.token = secrets.token_hex(16)
        self._request = wire.Request(
            protocol=1,
            token=self.token,
            captures=captures,
            mounts=list(map(_mount, job.writes)),
        )
        self.result_path = wire.RESULT_ROUTE.format(token=self._request.token)
        self.result: wire.Result | None = None
        self._problem = _NO_RESULT

    def add_to(self, body: Json) -> Json:
        """Return a copy of a request's body that carries the captures and mounts."""
        others = body.get(wire.REQUEST_FIELD) or {}
        if not isinstance(others, dict) or wire.KEY in others:
            raise InvalidInput(
                f"{wire.REQUEST_FIELD} must be an object without the key {wire.KEY!r}, which "
                "Manifold sets itself. Leave that out."
            )
        return body | {wire.REQUEST_FIELD: others | {wire.KEY: self._request.model_dump_json()}}

    def take_from(self, document: Json) -> bool:
        """Move any result out of a reply or a stream's event, and return whether it had one."""
        carried = document.get(wire.RESULT_FIELD)
        if not isinstance(carried, dict) or wire.KEY not in carried:
            return False
        self.take_result(carried.pop(wire.KEY))
        document[wire.RESULT_FIELD] = carried or None
        return True

    def take_result(self, given: object) -> None:
        """Keep a result, given as JSON text or its value, if it is the answer to this request."""
        try:
            result = wire.parse(wire.Result, given, "result")
        except InvalidInput as error:
            self._problem = f"The engine's rows and counts cannot be read. {error}"
            return
        if result.token == self._request.token and all(map(self._fits, result.choices)):
            self.result = result
        else:
            self._problem = (
                "The engine's rows and counts are not those that this request asked for. Check "
                "for a cache or a proxy in front of it."
            )

    def outcome(
        self, reply: ReplyAccumulator, index: int = 0, *, prompts: int = 1, n: int = 1
    ) -> ChoiceOutcome:
        """Return a choice's deposits and counts. With no result for it, no count is believed."""
        request_id = self._request_id(reply, index, prompts, n)
        results = self.result.choices if self.result else []
        choice = next((each for each in results if each.index == index), None)
        if choice is None:
            counts = [MountCount(None, self._problem)] * len(self._request.mounts)
            warnings = [f"There is no State. {self._problem}"] if self._request.captures else []
            return ChoiceOutcome(request_id, counts, warnings)
        # The reply's own tokens are the better witness of how many positions a mount had to reach.
        sampled = len(reply.choices[index].token_ids or ()) or choice.sampled
        origin = DepositOrigin(
            self._card, request_id, self._created_at, choice.prompt_tokens, sampled
        )
        captures, deposit, trace = self._request.captures, None, None
        if self._job.capture is not None and (captured := choice.captures[0]):
            deposit = encode_deposit(captured, captures[0], origin)
        if self._job.memory:
            trace = memory_trace.encode(
                choice.captures[-1],
                captures[-1],
                origin,
                self._job.memory,
                content_parts.join(reply.choices[index].content().words),
                self._description.separators,
            )
        counts = list(map(MountCount, choice.counts))
        return ChoiceOutcome(request_id, counts, list(choice.warnings), sampled, deposit, trace)

    def _fits(self, choice: wire.ChoiceResult) -> bool:
        asked, width = self._request, self._description.width
        if (len(choice.counts), len(choice.captures)) != (len(asked.mounts), len(asked.captures)):
            return False
        return all(
            captured.rows.shape[1:] == (len(capture.layers), width)
            if captured
            else capture.max_rows is not None
            for capture, captured in zip(asked.captures, choice.captures, strict=True)
        )

    def _request_id(self, reply: ReplyAccumulator, index: int, prompts: int, n: int) -> str:
        """Return an id of the shape that vLLM gives a deposit, so that the reply's id finds it."""
        known = reply.request_id(index, prompts=prompts, n=n)
        number = "-0" if prompts * n == 1 and known.startswith("cmpl-") else ""
        return f"{known}{number}-{self._request.token[:8]}"


def _mount(write: Write) -> wire.Mount:
    return validated(
        wire.Mount,
        rows=tensors.as_matrix(write.rows),
        layer=write.layer,
        mode=write.mode,
        positions=write.positions,
        alpha=write.alpha,
        follows=write.follows,
    )
