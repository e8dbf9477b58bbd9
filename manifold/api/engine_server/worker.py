"""The one thread that runs the model, so that the event loop never waits for it."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from manifold.api.engine_server.deposit_writer import DepositWriter
from manifold.api.engine_server.injector import Injector
from manifold.engines.protocol import Completion, Job, Prompt, SamplingParams

if TYPE_CHECKING:
    from manifold.engines.torch import TorchEngine

Event = tuple[int, str | Completion]
"""A choice's number, with its next piece of text or, last of all, its completion."""


@dataclass(frozen=True, slots=True)
class ChoiceJob:
    """One reply to one prompt. The mount and the captures take it for a request of its own."""

    request_id: str
    prompt: Prompt
    sampling: SamplingParams


class ModelWorker:
    def __init__(self, engine: "TorchEngine", recorder: DepositWriter, injector: Injector) -> None:
        self._engine = engine
        self._recorder = recorder
        self._injector = injector
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="engine")

    async def generate(
        self, choices: Sequence[ChoiceJob], abandoned: threading.Event
    ) -> AsyncIterator[Event]:
        """Wait for the model, then run the choices in order, until `abandoned` is set."""
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Event | None] = asyncio.Queue()

        def work() -> None:
            for number, choice in enumerate(choices):
                if abandoned.is_set():
                    return
                for piece in self._run(choice, abandoned.is_set):
                    loop.call_soon_threadsafe(events.put_nowait, (number, piece))

        working = loop.run_in_executor(self._thread, work)
        working.add_done_callback(lambda _: events.put_nowait(None))
        while event := await events.get():
            yield event
        await working

    def _run(self, choice: ChoiceJob, cancelled: Callable[[], bool]) -> Iterator[str | Completion]:
        """The completion comes once it is counted and filed, so no reply outruns its proof."""
        with (
            self._recorder.recording(choice.request_id) as (capture, file),
            self._injector.seeding() as (writes, tally),
        ):
            job = Job([choice.prompt], choice.sampling, capture, writes)
            for piece in self._engine.stream(job, choice.request_id, cancelled=cancelled):
                if isinstance(piece, Completion):
                    completion = piece
                else:
                    yield piece
            tally(completion.counts)
            if completion.deposit is not None:
                file(completion.deposit)
        if completion.failure is not None:
            raise completion.failure
        yield completion
