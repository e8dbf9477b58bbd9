"""`TorchEngine`, which imports torch only when an engine is made."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TYPE_CHECKING, get_args

from manifold import extras, validation
from manifold.codecs import wire
from manifold.engines.protocol import Capabilities, Completion, Job, ModelCard
from manifold.engines.torch import chat_template, placeholders, token_text
from manifold.errors import Incompatible, InvalidInput
from manifold.schemas.literals import Placement

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

    from manifold.engines.torch.decoding import Batch
    from manifold.engines.torch.requests import JobPlan, TokenizedRequest
    from manifold.engines.torch.resuming import Resumption
    from manifold.schemas.tensors import Array

_LARGEST_BATCH = 65_536


class TorchEngine:
    """Runs a Hugging Face decoder model in this process: it generates, captures and mounts.

    Pass it to `store.generate` and `store.capture`. It needs the `torch` extra.

    It never runs a checkpoint's own code, and a multimodal model runs on text alone. Of the
    checkpoint's generation config it uses only the EOS ids. Raw text begins with exactly one BOS if
    the model needs one. A model without a chat template gets lines such as `User: Hello`.

    It is tested on a CPU, with Llama, GPT-2, GPT-J, Qwen and Gemma. To shard or quantise a model,
    load it yourself, but neither is tested.

    Args:
        model: A hub id, a folder, or a loaded transformers or PEFT model. A loaded one needs `name`
            and `tokenizer`, and takes no `adapter`. It is put in eval mode, and `device` or `dtype`
            changes it in place. Make a new engine after you edit weights through `.data`, which
            checkpoints may not notice.
        adapter: The hub id or folder of a PEFT adapter, with safetensors weights.
        adapter_off: Layers that run without `adapter`, which must be a plain LoRA.
        device: The default is CUDA if there is one, else the CPU. A loaded model stays where it
            is, unless this is given.
        dtype: `bfloat16`, `float16`, `float32` or `float64`. The default is the checkpoint's, or
            `float32` on a CPU. A loaded model keeps its own, unless this is given.
        name: The string by which a store knows the model. The default is its hub id or folder. An
            adapter's name and hash are appended. The dtype and `compile` are not, so give a name to
            keep such runs apart.
        tokenizer: A hub id, a folder or a loaded tokenizer. The default is the model's.
        batch_size: How many prompts share a forward pass. Use 1 where the low bits must not
            depend on the other prompts.
        compile: Run the blocks through torch.compile, with the mounts and their counter inside the
            graphs. True means inductor, which changes the low bits and on a CPU needs a C++
            compiler. A string names another backend. A compiled job may have 4 mounts and 2,048
            rows, and no fitted adapter. Do not compile the model yourself, since a graph runs no
            hook that is added later.

    Raises:
        NotFound: The model, the adapter or the tokenizer cannot be found.
        InvalidInput: An argument is malformed, or the checkpoint cannot be loaded whole.
        Incompatible: The architecture or the adapter is not one that the engine can run.
        TooLarge: The model does not fit on the device.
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
        from manifold.engines.torch import loading, resuming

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
        self._compiled = (
            compiled.CompiledBlocks(self._decoder, backend, self._batch_size) if backend else None
        )
        self._resumer = resuming.Resumer(self._decoder)

    def __repr__(self) -> str:
        decoder = self._decoder
        return f"<TorchEngine {decoder.card.model} on {decoder.device} in {decoder.dtype}>"

    @property
    def capabilities(self) -> Capabilities:
        """What this engine can do: everything, except fitted adapters if it is compiled."""
        from manifold.engines.torch.checkpoints import TorchCheckpoints
        from manifold.engines.torch.internals import TorchInternals

        return Capabilities(
            placements=get_args(Placement),
            chosen_positions=True,
            stacked_mounts=True,
            embedding=True,
            whole_prompt=True,
            adapters=self._compiled is None,
            logits=True,
            forced_tokens=True,
            memory=token_text.has_pieces(self._decoder.tokenizer),
            placeholder=placeholders.text_of(self._decoder.tokenizer),
            raw_captures=True,
            chat_options=True,
            tokenizer=self,
            internals=TorchInternals(self._decoder),
            checkpoints=TorchCheckpoints(self._decoder, self._resumer),
            versions=self.versions,
        )

    def describe(self) -> ModelCard:
        """Describe the model.

        Returns:
            Its name, width, number of blocks, architecture and tokenizer.
        """
        return self._decoder.card

    def describe_for_clients(self) -> wire.Description:
        """Describe the model as a server of the per-request protocol does.

        Returns:
            What `describe` does, with the dtype, the placeholder and the template's separators.
        """
        decoder, card = self._decoder, self._decoder.card
        return wire.Description.model_validate(
            {
                "model": card.model,
                "width": card.width,
                "blocks": card.blocks,
                "architecture": card.architecture,
                "tokenizer": card.tokenizer,
                "dtype": str(decoder.dtype).removeprefix("torch."),
                "placeholder": placeholders.text_of(decoder.tokenizer),
                "separators": chat_template.separators(decoder.tokenizer),
            }
        )

    def tokenize(self, text: str) -> list[int]:
        """Tokenize text as it would stand in a reply, with no special tokens.

        Args:
            text: Any text. A leading space is usually part of the first token.

        Returns:
            The token ids.
        """
        return self._decoder.tokenize(text)

    def token_text(self, token_id: int) -> str:
        """Decode one token.

        Args:
            token_id: An id in the model's vocabulary.

        Returns:
            Its text, with any leading space.
        """
        return str(self._decoder.tokenizer.decode([token_id], clean_up_tokenization_spaces=False))

    def unembed(self, residuals: Array) -> Array:
        """Pass residuals through the model's own final norm and head.

        Args:
            residuals: [rows, width], taken as the output of the last block.

        Returns:
            The float32 logits, [rows, vocabulary].
        """
        return self._decoder.unembed(residuals)

    def versions(self) -> dict[str, str]:
        """Report what the engine's numbers depend on, beyond the model's name.

        Returns:
            A hash of a sample of the weights, the dtype, the device, the number of threads, the
            versions of torch and transformers, and any compile backend.
        """
        backend = {"compile": self._compiled.backend} if self._compiled else {}
        return self._decoder.versions() | backend

    def run(self, job: Job) -> list[Completion]:
        """Run a job's prompts in batches. Nothing is stored. Jobs from several threads take turns.

        Args:
            job: The prompts, with their sampling, capture, mounts and any checkpoint.

        Returns:
            A completion for each prompt, in order. If a mounted request fails, the error is its
            completion's `failure`, so that the mount still gets a receipt.

        Raises:
            InvalidInput: A prompt or a setting is malformed, or the logits overflow.
            Incompatible: A mount, an adapter or a compact checkpoint does not fit.
            TooLarge: A prompt exceeds the context, or a batch the device's memory.
        """
        plan = self._plan(job)
        # Prompts of like length share a batch, which then holds little padding.
        queue = sorted(plan.requests, key=lambda request: -len(request.input_ids))
        finished: dict[str, Completion] = {}
        resumptions = self._resumptions(job, plan)
        size = 1 if resumptions else self._batch_size
        with self._decoder.lock:
            for start in range(0, len(queue), size):
                requests = queue[start : start + size]
                completions = self._batch(plan, requests, resumptions).run()
                finished.update(zip((each.id for each in requests), completions, strict=True))
        return [finished[request.id] for request in plan.requests]

    def stream(
        self, job: Job, request_id: str, *, cancelled: Callable[[], bool] | None = None
    ) -> Generator[str | Completion, None, None]:
        """Stream the reply to one prompt. Other jobs wait until the stream ends or is closed.

        A bad job is refused by this call, as by `run`, and not by the first `next`.

        Args:
            job: A job with exactly one prompt.
            request_id: The id for the completion and its deposit.
            cancelled: Called after each token. Once it returns true, the reply ends with the
                finish reason `abort`.

        Returns:
            A generator of the reply's text, piece by piece, and last of its completion.
        """
        plan = self._plan(job, validation.label(request_id, "The request id"))
        if len(plan.requests) != 1:
            raise InvalidInput(
                f"A stream takes one prompt, and this job has {len(plan.requests)}. Use run."
            )
        batch = self._batch(plan, plan.requests, self._resumptions(job, plan))
        events = self._stream_batch(batch, cancelled)
        return plan.tools.without_calls(events) if plan.tools else events

    def _stream_batch(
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
        if self._compiled:
            from manifold.engines.torch.compiled import require_room

            require_room(plan.mounts)
            if plan.adapters:
                raise Incompatible(
                    "A compiled engine cannot mount a fitted adapter. Make one without compile, "
                    "or export the adapter as a LoRA and load that."
                )
        return plan

    def _resumptions(self, job: Job, plan: JobPlan) -> dict[str, Resumption]:
        """Fit the job's checkpoint to each request, by id, if it has one or asks for a draft."""
        requests = plan.requests if job.resume or job.checkpoint else []
        return {each.id: self._resumer.of_request(plan, each, job.resume) for each in requests}

    def _batch(
        self,
        plan: JobPlan,
        requests: Sequence[TokenizedRequest],
        resumptions: dict[str, Resumption],
    ) -> Batch:
        from manifold.engines.torch.decoding import Batch
        from manifold.engines.torch.mount_hooks import MountHooks

        resumption = resumptions.get(requests[0].id)
        # The attention that reads a compact cache is not for a graph.
        if self._compiled and not (resumption and resumption.use.kind == "compact"):
            writer = self._compiled.writer(plan.mounts, len(requests))
        else:
            writer = MountHooks(self._decoder, plan.mounts)
        return Batch(self._decoder, plan, requests, writer, resumption)
