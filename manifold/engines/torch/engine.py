"""The engine's public face. It imports torch only once an engine is made."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TYPE_CHECKING, get_args

from manifold import extras, validation
from manifold.engines.protocol import Capabilities, Completion, Job, ModelCard
from manifold.errors import Incompatible, InvalidInput
from manifold.schemas.literals import Placement

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

    from manifold.engines.torch.decoding import Batch
    from manifold.engines.torch.requests import JobPlan, TokenizedRequest
    from manifold.schemas.tensors import Array

_LARGEST_BATCH = 65_536


class TorchEngine:
    """Runs a Hugging Face decoder model in this process: it captures, mounts and counts.

    `model` is a hub id, a folder, or a loaded transformers or PEFT model, which needs a `name` and
    a `tokenizer`. `adapter` is a PEFT adapter's hub id or folder, and `adapter_off` lists layers
    that run without it. By default the model runs on CUDA in its checkpoint's dtype, or without
    CUDA on the CPU in float32.

    `compile` runs the blocks through torch.compile, with the mounts and their counter inside the
    graphs. It is True for inductor, or a backend's name.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | torch.nn.Module,
        *,
        adapter: str | os.PathLike[str] | None = None,
        adapter_off: Iterable[int] | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        name: str | None = None,
        tokenizer: str | os.PathLike[str] | PreTrainedTokenizerBase | None = None,
        batch_size: int = 8,
        compile: bool | str = False,
    ) -> None:
        self._batch_size = validation.whole_number(batch_size, "batch_size", 1, _LARGEST_BATCH)
        extras.require("torch", "Running a model", "torch", "transformers")
        from manifold.engines.torch import loading

        backend = None
        if compile is not False:
            from manifold.engines.torch import compiled

            backend = compiled.resolve_backend(compile)
        self._decoder = loading.load(
            model,
            adapter=adapter,
            adapter_off=adapter_off,
            device=device,
            dtype=dtype,
            name=name,
            tokenizer=tokenizer,
        )
        self._graphs = (
            compiled.CompiledBlocks(self._decoder, backend, self._batch_size) if backend else None
        )

    def __repr__(self) -> str:
        decoder = self._decoder
        return f"<TorchEngine {decoder.card.model} on {decoder.device} in {decoder.dtype}>"

    @property
    def capabilities(self) -> Capabilities:
        """What this engine can do: everything, except fitted adapters if it is compiled."""
        from manifold.engines.torch.internals import TorchInternals

        return Capabilities(
            placements=get_args(Placement),
            chosen_positions=True,
            stacked_mounts=True,
            embedding=True,
            whole_prompt=True,
            adapters=self._graphs is None,
            logits=True,
            forced_tokens=True,
            tokenizer=self,
            internals=TorchInternals(self._decoder),
            versions=self.versions,
        )

    def describe(self) -> ModelCard:
        return self._decoder.card

    def tokenize(self, text: str) -> list[int]:
        """Without special tokens, as it would stand in a reply."""
        return self._decoder.tokenize(text)

    def token_text(self, token_id: int) -> str:
        return str(self._decoder.tokenizer.decode([token_id], clean_up_tokenization_spaces=False))

    def unembed(self, residuals: Array) -> Array:
        """The float32 logits that the model gives if these rows leave its last block."""
        return self._decoder.unembed(residuals)

    def versions(self) -> dict[str, str]:
        """What its numbers depend on, beyond the model's name."""
        compiled = {"compile": self._graphs.backend} if self._graphs else {}
        return self._decoder.versions() | compiled

    def run(self, job: Job) -> list[Completion]:
        """A completion for each prompt, in order. Jobs from several threads take turns."""
        plan = self._plan(job)
        # Prompts of like length share a batch, which then holds little padding.
        queue = sorted(plan.requests, key=lambda request: -len(request.input_ids))
        finished: dict[str, Completion] = {}
        with self._decoder.lock:
            for start in range(0, len(queue), self._batch_size):
                requests = queue[start : start + self._batch_size]
                completions = self._batch(plan, requests).run()
                finished.update(zip((each.id for each in requests), completions, strict=True))
        return [finished[request.id] for request in plan.requests]

    def stream(
        self, job: Job, request_id: str, *, cancelled: Callable[[], bool] | None = None
    ) -> Generator[str | Completion, None, None]:
        """The reply to a job's one prompt, piece by piece, and last its completion.

        A bad job is refused by this call, not by the first `next`. Once `cancelled()` is true the
        reply ends with "abort". Other jobs wait until the stream ends or is closed.
        """
        plan = self._plan(job, validation.label(request_id, "The request id"))
        if len(plan.requests) != 1:
            raise InvalidInput(
                f"A stream takes one prompt, and this job has {len(plan.requests)}. Use run."
            )
        return self._pieces(self._batch(plan, plan.requests), cancelled)

    def _pieces(
        self, batch: Batch, cancelled: Callable[[], bool] | None
    ) -> Generator[str | Completion, None, None]:
        with self._decoder.lock:
            while batch.running:
                batch.advance()
                if cancelled is not None and cancelled():
                    batch.abort()
                yield from batch.new_text()
        yield from batch.completions()

    def _plan(self, job: Job, request_id: str | None = None) -> JobPlan:
        from manifold.engines.torch.requests import JobPlan

        plan = JobPlan.of(job, self._decoder, request_id)
        if self._graphs:
            from manifold.engines.torch.compiled import require_room

            require_room(plan.mounts)
            if plan.adapters:
                raise Incompatible(
                    "A compiled engine cannot mount a fitted adapter. Make one without compile, "
                    "or export the adapter as a LoRA and load that."
                )
        return plan

    def _batch(self, plan: JobPlan, requests: Sequence[TokenizedRequest]) -> Batch:
        from manifold.engines.torch.decoding import Batch
        from manifold.engines.torch.mount_hooks import MountHooks

        if self._graphs:
            writer = self._graphs.writer(plan.mounts, len(requests))
            return Batch(self._decoder, plan, requests, writer)
        return Batch(self._decoder, plan, requests, MountHooks(self._decoder, plan.mounts))
