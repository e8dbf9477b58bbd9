"""The decode loop: some requests, padded to one length, a forward pass at a time."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from manifold.engines.local import deposits
from manifold.engines.local.decoder import Decoder
from manifold.engines.local.plans import Plan, Request
from manifold.engines.local.replies import Reply
from manifold.engines.local.sampling import Sampler
from manifold.engines.local.shifts import Shifter
from manifold.engines.local.steps import Step
from manifold.engines.local.taps import Recorder
from manifold.engines.local.writes import Writing
from manifold.engines.protocol import Completion, Count
from manifold.schemas.errors import Incompatible, InvalidInput, ManifoldError, TooLarge


class Batch:
    """A request that finishes keeps its row, masked, and is no longer written to or captured."""

    def __init__(
        self, decoder: Decoder, plan: Plan, requests: Sequence[Request], writer: Writing
    ) -> None:
        self._decoder = decoder
        self._plan = plan
        self._requests = requests
        self._created_at = time.time()
        self._writer = writer
        self._shifter = Shifter(plan.adapters)
        self._recorder = Recorder(plan.tap, len(requests)) if plan.tap else None
        self._sampler = Sampler(plan.sampling, len(requests), decoder.end_ids)
        self._replies = [
            Reply(
                decoder.tokenizer,
                request.prompt_ids,
                end_ids=decoder.end_ids,
                stop=request.stop,
                min_tokens=plan.sampling.min_tokens,
                max_tokens=request.max_tokens,
            )
            for request in requests
        ]
        self._generates = plan.sampling.max_tokens > 0
        self._position = 0
        self._cache: object = None
        self._summaries: list[Tensor] = []
        self._logits: list[Tensor] = []

    @property
    def running(self) -> list[int]:
        return [row for row, reply in enumerate(self._replies) if reply.finish_reason is None]

    def run(self) -> list[Completion]:
        """Under a mount a failure is handed back and not raised, so that it gets its receipt."""
        try:
            while self.running:
                self.advance()
        except (InvalidInput, Incompatible) as error:
            if not (self._plan.mounts or self._plan.adapters):
                raise
            return [self._failed(row, error) for row in range(len(self._requests))]
        return self.completions()

    @torch.inference_mode()
    def advance(self) -> None:
        """Sample at the next position."""
        logits = self._forward(*(self._feed_back() if self._position else self._read_prompts()))
        running = self.running
        if not logits.amax(1)[running].isfinite().all():
            raise InvalidInput(
                f"The logits at position {self._position} are not finite: the model overflowed "
                f"{self._decoder.dtype}. Lower any mount's alpha, or use a wider dtype."
            )
        if self._recorder:
            self._summaries.append(deposits.summarize(logits))
        if self._plan.keep_logits:
            self._logits.append(logits.cpu())
        tokens = self._sampler.pick(logits, self._position)
        for row in running:
            self._replies[row].add(tokens[row])
        self._position += 1
        if not self.running:
            self._cache = None

    def abort(self) -> None:
        for row in self.running:
            self._replies[row].finish("abort")
        self._cache = None

    def new_text(self) -> list[str]:
        return [text for reply in self._replies if (text := reply.release())]

    def completions(self) -> list[Completion]:
        completions = [self._completion(row) for row in range(len(self._requests))]
        if self._recorder and self._plan.tap:
            summaries = torch.stack(self._summaries, 1).cpu()
            for row, recording in enumerate(self._recorder.recordings()):
                completions[row].deposit = deposits.encode(
                    recording,
                    summaries[row, : completions[row].sampled],
                    self._plan.tap,
                    card=self._plan.card,
                    request_id=self._requests[row].id,
                    created_at=self._created_at,
                    prompt_ids=self._requests[row].prompt_ids,
                    reply_ids=self._replies[row].token_ids,
                )
        return completions

    def _read_prompts(self) -> tuple[Tensor, Step, list[int]]:
        # Replies must all start in one column, so only a job without any may pad on the right.
        pad_left = self._generates or self._decoder.tokenizer.padding_side == "left"
        length = max(len(request.input_ids) for request in self._requests)
        input_ids = torch.zeros((len(self._requests), length), dtype=torch.long)
        mask = torch.zeros_like(input_ids)
        step = Step({}, {}, device=self._decoder.device)
        for row, request in enumerate(self._requests):
            start = length - len(request.input_ids) if pad_left else 0
            own = slice(start, start + len(request.input_ids))
            input_ids[row, own], mask[row, own] = torch.tensor(request.input_ids), 1
            step.columns[row] = request.columns(start)
            room = request.placeholders
            step.placeholders[row] = range(start + room.start, start + room.stop)
        self._mask = mask.to(step.device)
        return input_ids.to(step.device), step, [columns[0] for columns in step.columns.values()]

    def _feed_back(self) -> tuple[Tensor, Step, list[int]]:
        is_running = [[int(reply.finish_reason is None)] for reply in self._replies]
        self._mask = torch.cat([self._mask, self._mask.new_tensor(is_running)], 1)
        input_ids = self._mask.new_tensor([reply.token_ids[-1:] for reply in self._replies])
        step = Step({row: {self._position: 0} for row in self.running}, device=input_ids.device)
        return input_ids, step, [0] * len(self._replies)

    def _forward(self, input_ids: Tensor, step: Step, last_columns: list[int]) -> Tensor:
        hooks = self._recorder.hooks(step) if self._recorder else ()
        try:
            # Writes come first, so that a capture holds what the next block reads.
            with self._shifter.shifting(step), self._writer.writing(step, input_ids.shape):
                logits, self._cache = self._decoder.forward(
                    input_ids,
                    self._mask,
                    last_columns,
                    hooks,
                    cache=self._cache,
                    use_cache=self._generates,
                )
        except torch.OutOfMemoryError as error:
            raise TooLarge(
                f"{step.device} ran out of memory on a batch of {len(input_ids)} by "
                f"{self._mask.shape[1]:,} tokens. Lower batch_size, or shorten the prompts."
            ) from error
        if self._recorder:
            self._recorder.require_fired()
        return logits

    def _failed(self, row: int, error: ManifoldError) -> Completion:
        doubt = f"The request failed. {error}"
        counts = [Count(count.applied, doubt) for count in self._writer.counts(row)]
        shifted = [Count(count.applied, doubt) for count in self._shifter.counts(row)]
        return Completion(None, counts=counts, adapter_counts=shifted, failure=error)

    def _completion(self, row: int) -> Completion:
        request, reply = self._requests[row], self._replies[row]
        sampled = max(len(reply.token_ids), 1)
        completion = Completion(
            request.id,
            reply.text,
            reply.finish_reason,
            request.prompt_ids,
            reply.token_ids,
            sampled,
            counts=self._writer.counts(row),
            adapter_counts=self._shifter.counts(row),
            warnings=list(self._plan.warnings),
        )
        if self._plan.keep_logits:
            completion.logits = torch.stack([each[row] for each in self._logits[:sampled]]).numpy()
        if reply.finish_reason == "length" and request.max_tokens < self._plan.sampling.max_tokens:
            completion.warnings.append(
                f"The reply filled the model's context of {self._decoder.context:,} tokens before "
                "max_tokens. Shorten the prompt for a longer one."
            )
        return completion
