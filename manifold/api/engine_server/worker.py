"""The one thread that runs the model, so that the event loop never waits for it."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from manifold.api.engine_server.deposit_writer import DepositWriter
from manifold.api.engine_server.injector import Injector
from manifold.engines.handoff import Handoff
from manifold.engines.protocol import Completion, Job

if TYPE_CHECKING:
    from manifold.engines.torch import TorchEngine

ChoiceEvent = tuple[int, str | Completion]
"""A choice's number, with its next piece of text or, last of all, its completion."""


@dataclass(frozen=True, slots=True)
class ChoiceJob:
    """One reply to one prompt. It counts as a request of its own for the mount and for deposits."""

    request_id: str
    job: Job
    token: str | None
    """Set if it carries its own captures and mounts, so it leaves no file and takes no other."""


@dataclass(frozen=True, slots=True)
class Signals:
    """What the patched vLLM's protocol sets for all requests."""

    deposits: DepositWriter
    injector: Injector


class ModelWorker:
    """Runs one choice at a time, in order of arrival."""

    def __init__(
        self, engine: "TorchEngine", signals: Signals | None, handoffs: Mapping[str, Handoff]
    ) -> None:
        self._engine = engine
        self._signals = signals
        self._handoffs = handoffs
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="engine")

    async def generate(
        self, choices: Sequence[ChoiceJob], cancel: threading.Event
    ) -> AsyncIterator[ChoiceEvent]:
        """Wait for the model, then run the choices in order and yield their output.

        Generation stops once `cancel` is set.
        """
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[ChoiceEvent | None] = asyncio.Queue()

        def work() -> None:
            for number, choice in enumerate(choices):
                if cancel.is_set():
                    return
                for piece in self._run(choice, cancel.is_set):
                    loop.call_soon_threadsafe(events.put_nowait, (number, piece))

        future = loop.run_in_executor(self._thread, work)
        future.add_done_callback(lambda _: events.put_nowait(None))
        while event := await events.get():
            yield event
        await future

    def _run(self, choice: ChoiceJob, cancelled: Callable[[], bool]) -> Iterator[str | Completion]:
        """Yield a choice's text, and then its completion.

        The completion comes after the mount's writes are counted and the deposit is written, so
        that a client that has the reply can read both.
        """
        stream = partial(self._engine.stream, request_id=choice.request_id, cancelled=cancelled)
        if choice.token or self._signals is None:
            handoff = self._handoffs.get(choice.token or "")
            yield from handoff.stream(choice.job, stream) if handoff else stream(choice.job)
            return
        with (
            self._signals.deposits.for_request(choice.request_id) as (capture, write_deposit),
            self._signals.injector.for_request() as (writes, add_counts),
        ):
            job = replace(choice.job, capture=capture, writes=writes)
            for piece in stream(job):
                if isinstance(piece, Completion):
                    completion = piece
                else:
                    yield piece
            add_counts(completion.counts)
            if completion.deposit is not None:
                write_deposit(completion.deposit)
        if completion.failure is not None:
            raise completion.failure
        yield completion
