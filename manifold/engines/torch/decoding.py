"""The decode loop: run a padded batch one forward pass at a time, sample, and detokenize."""

import math
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manifold.codecs import wire
from manifold.codecs.segments import Segment
from manifold.engines import memory_trace
from manifold.engines.deposit_encoding import DepositOrigin, encode_deposit
from manifold.engines.protocol import CacheUse, Completion, MountCount, SamplingParams
from manifold.engines.torch import capture_hooks, chat_template, grouped_attention, token_text
from manifold.engines.torch.adapter_hooks import AdapterHooks
from manifold.engines.torch.capture_hooks import CaptureHooks, HookedRows
from manifold.engines.torch.decoder import Decoder, Hook, Step
from manifold.engines.torch.masked_attention import MaskedAttention
from manifold.engines.torch.mount_hooks import MountWriter
from manifold.engines.torch.requests import JobPlan, TokenizedRequest
from manifold.engines.torch.resuming import Resumption
from manifold.errors import Incompatible, InvalidInput, ManifoldError, TooLarge
from manifold.schemas import tensors

_GREEDY_BELOW = 1e-5  # Dividing by less can overflow, and would pick the same token.
_CONTEXT_TOKENS = 64
_INCOMPLETE_CHARACTER = "\ufffd"


class Batch:
    """Requests that are decoded together.

    One that finishes keeps its row, masked, and is no longer written to or captured. A request
    with a `resumption` is alone in its batch.
    """

    def __init__(
        self,
        decoder: Decoder,
        plan: JobPlan,
        requests: Sequence[TokenizedRequest],
        writer: MountWriter,
        resumption: Resumption | None = None,
    ) -> None:
        self._resumption = resumption
        self._draft: Segment | None = None
        self._decoder = decoder
        self._plan = plan
        self._requests = requests
        self._created_at = time.time()
        self._writer = writer
        self._adapter_hooks = AdapterHooks(plan.adapters)
        self._capture_hooks = [
            CaptureHooks(capture, [request.first_position(capture) for request in requests])
            for capture in plan.captures
        ]
        self._sampler = Sampler(plan.sampling, len(requests), decoder.end_ids)
        self._replies = [
            Detokenizer(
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
        self._attention: MaskedAttention | None = None
        self._cached = 0
        """How many of the prompt's tokens `read_history` has put in the cache."""
        self._summaries: list[Tensor] = []
        self._logits: list[Tensor] = []

    @property
    def running(self) -> list[int]:
        """The rows of the requests that have not finished."""
        return [row for row, reply in enumerate(self._replies) if reply.finish_reason is None]

    def run(self) -> list[Completion]:
        """Decode to the end, and return the completions.

        Under a mount a failure is returned and not raised, so that the mount gets its receipt.
        """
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
        """Run one forward pass, and add a token to each running reply."""
        if self._position:
            logits = self._forward(*self._decode_inputs())
        else:
            self.read_history()
            logits = self._forward(*self._prefill_inputs(slice(self._cached, None)))
        running = self.running
        if not logits.amax(1)[running].isfinite().all():
            raise InvalidInput(
                f"The logits at position {self._position} are not finite: the model overflowed "
                f"{self._decoder.dtype}. Lower any mount's alpha, or use a wider dtype."
            )
        if self._plan.has_deposit:
            self._summaries.append(capture_hooks.summarize_logits(logits))
        if self._plan.keep_logits:
            self._logits.append(logits.cpu())
        tokens = self._sampler.sample(logits, self._position)
        for row in running:
            self._replies[row].add(tokens[row])
        self._position += 1
        if not self.running:
            self._cache = None

    @torch.inference_mode()
    def read_history(self) -> Segment | None:
        """Load any checkpoint, and read the tokens of any draft in a pass of their own.

        Returns the draft, unless a mount that belongs in it was not written as often as it must.
        """
        resumption = self._resumption
        if resumption is None or (layout := resumption.layout) is None:
            return None
        self._cached = resumption.use.reused
        with self._naming_out_of_memory():
            self._cache = layout.restore(resumption.chain, self._cached, self._plan.adapters)
        if resumption.use.kind == "compact":
            self._attention = layout.masked_attention(resumption.chain)
        if header := resumption.draft:
            own = slice(header.start, header.end)
            saved = {"tokens": np.array(self._requests[0].input_ids[own], np.int32)}
            self._forward(*self._prefill_inputs(own), layout.residual_hooks(saved))
            self._cached = header.end
            applied = [count.applied for counts in self._counts(0) for count in counts]
            if applied == self._plan.history_counts(header.end):
                saved |= layout.saved_from(self._cache, header.end - header.start)
                self._draft = Segment(header, saved)
        return self._draft

    def abort(self) -> None:
        for row in self.running:
            self._replies[row].finish("abort")
        self._cache = None

    def new_text(self) -> list[str]:
        """Return the pieces of text that are ready to stream."""
        return [text for reply in self._replies if (text := reply.take_new_text())]

    def completions(self) -> list[Completion]:
        """Return each request's completion, with its captures. Call it once, at the end."""
        completions = [self._completion(row) for row in range(len(self._requests))]
        for capture, hooks in zip(self._plan.captures, self._capture_hooks, strict=True):
            for row, hooked in enumerate(hooks.captured()):
                completions[row].warnings += hooked.warnings()
                completions[row].raw_captures.append(self._with_tokens(row, capture, hooked))
        summaries = torch.stack(self._summaries, 1).cpu() if self._plan.has_deposit else None
        for row, completion in enumerate(completions):
            self._encode_deposits(row, completion, None if summaries is None else summaries[row])
        return completions

    def _with_tokens(
        self, row: int, capture: wire.Capture, hooked: HookedRows
    ) -> wire.CapturedRows | None:
        if capture.max_rows and len(hooked.positions) > capture.max_rows:
            return None
        request, reply_ids = self._requests[row], self._replies[row].token_ids
        read, zero = request.prompt_ids + reply_ids, len(request.prompt_ids) - 1
        pieces = None
        if capture.tail is not None:
            pieces = request.pieces[zero + hooked.positions[0] :]
            pieces += token_text.pieces(self._decoder.tokenizer, reply_ids, is_reply=True)
        return wire.CapturedRows(
            rows=tensors.as_array(hooked.rows),
            positions=hooked.positions,
            token_ids=[read[zero + position] for position in hooked.positions],
            pieces=pieces,
        )

    def _encode_deposits(self, row: int, done: Completion, summaries: Tensor | None) -> None:
        """Turn the captures that the job did not ask for raw into its deposits."""
        plan, request, captures = self._plan, self._requests[row], list(self._plan.captures)
        origin = DepositOrigin(
            plan.card, request.id, self._created_at, len(request.prompt_ids), done.sampled or 1
        )
        if summaries is not None and (captured := done.raw_captures.pop()):
            done.deposit = encode_deposit(
                captured, captures.pop(), origin, summaries=summaries.numpy()
            )
        if plan.memory:
            separators = chat_template.separators(self._decoder.tokenizer)
            done.memory_deposit = memory_trace.encode(
                done.raw_captures.pop(), captures.pop(), origin, plan.memory, done.text, separators
            )

    def _prefill_inputs(self, part: slice) -> tuple[Tensor, Step, list[int]]:
        """Return a part of the padded prompts, its step, and each row's last column."""
        # Replies must all start in one column, so only a job without any may pad on the right.
        pad_left = self._generates or self._decoder.tokenizer.padding_side == "left"
        length = max(len(request.input_ids) for request in self._requests)
        input_ids = torch.zeros((len(self._requests), length), dtype=torch.long)
        mask = torch.zeros_like(input_ids)
        step, read = Step({}, device=self._decoder.device), range(length)[part]
        for row, request in enumerate(self._requests):
            start = length - len(request.input_ids) if pad_left else 0
            own = slice(start, start + len(request.input_ids))
            input_ids[row, own], mask[row, own] = torch.tensor(request.input_ids), 1
            shift = start - read.start
            columns = request.columns(shift).items()
            step.columns[row] = {at: column for at, column in columns if 0 <= column < len(read)}
            step.placeholders[row], *step.runs[row] = (
                range(shift + run.start, shift + run.stop)
                if start + run.start in read
                else range(0)
                for run in (request.placeholders, *request.runs)
            )
        self._mask = mask[:, : read.stop].to(step.device)
        last_columns = [columns.get(0, 0) for columns in step.columns.values()]
        return input_ids[:, part].to(step.device), step, last_columns

    def _decode_inputs(self) -> tuple[Tensor, Step, list[int]]:
        """Return the newest tokens, their step, and each row's last column."""
        is_running = [[int(reply.finish_reason is None)] for reply in self._replies]
        self._mask = torch.cat([self._mask, self._mask.new_tensor(is_running)], 1)
        input_ids = self._mask.new_tensor([reply.token_ids[-1:] for reply in self._replies])
        step = Step({row: {self._position: 0} for row in self.running}, device=input_ids.device)
        return input_ids, step, [0] * len(self._replies)

    def _forward(
        self,
        input_ids: Tensor,
        step: Step,
        last_columns: list[int],
        draft_hooks: Iterable[tuple[int, Hook]] = (),
    ) -> Tensor:
        hooks = (hook for each in self._capture_hooks for hook in each.hooks(step))
        follows_cache = self._cached and not (self._position or self._attention)
        # Writes come first, so that a capture holds what the next block reads.
        with (
            grouped_attention.installed(self._decoder.model) if follows_cache else nullcontext(),
            self._naming_out_of_memory(),
            self._adapter_hooks.installed(step),
            self._writer.installed(step, input_ids.shape),
            self._attention.installed(self._mask.shape[1]) if self._attention else nullcontext(),
        ):
            logits, self._cache = self._decoder.forward(
                input_ids,
                self._mask,
                last_columns,
                chain(hooks, draft_hooks),
                cache=self._cache,
                use_cache=self._generates or self._cache is not None,
            )
        for each in self._capture_hooks:
            each.require_fired()
        return logits

    @contextmanager
    def _naming_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            length = max(len(request.input_ids) for request in self._requests) + self._position
            raise TooLarge(
                f"{self._decoder.device} ran out of memory on a batch of {len(self._requests)} by "
                f"{length:,} tokens. Lower batch_size, or shorten the prompts."
            ) from error

    def _counts(self, row: int) -> tuple[list[MountCount], list[MountCount]]:
        """Return the mounts' counts and the adapters', with those made for the reused tokens."""
        mounts = self._writer.counts(row)
        counts = mounts + self._adapter_hooks.counts(row)
        if self._resumption:
            earlier = self._plan.history_counts(self._resumption.use.reused)
            pairs = zip(counts, earlier, strict=True)
            counts = [MountCount((count.applied or 0) + before) for count, before in pairs]
        return counts[: len(mounts)], counts[len(mounts) :]

    def _failed(self, row: int, error: ManifoldError) -> Completion:
        doubt = f"The request failed. {error}"
        counts, adapter_counts = (
            [MountCount(count.applied, doubt) for count in each] for each in self._counts(row)
        )
        return Completion(None, counts=counts, adapter_counts=adapter_counts, failure=error)

    def _completion(self, row: int) -> Completion:
        request, reply = self._requests[row], self._replies[row]
        sampled = max(len(reply.token_ids), 1)
        counts, adapter_counts = self._counts(row)
        replay = CacheUse("replay", 0, len(request.input_ids))
        completion = Completion(
            request.id,
            reply.text,
            reply.finish_reason,
            request.prompt_ids,
            reply.token_ids,
            sampled,
            counts=counts,
            adapter_counts=adapter_counts,
            warnings=list(self._plan.warnings),
            cache_use=self._resumption.use if self._resumption else replay,
            draft=self._draft,
        )
        if self._plan.tools:
            self._plan.tools.take_calls(completion)
        if self._plan.keep_logits:
            completion.logits = torch.stack([each[row] for each in self._logits[:sampled]]).numpy()
        if reply.finish_reason == "length" and request.max_tokens < self._plan.sampling.max_tokens:
            completion.warnings.append(
                f"The reply filled the model's context of {self._decoder.context:,} tokens before "
                "max_tokens. Shorten the prompt for a longer one."
            )
        return completion


class Sampler:
    """Picks tokens. Each request has its own generator, so its draws do not depend on its batch."""

    def __init__(self, sampling: SamplingParams, requests: int, end_ids: frozenset[int]) -> None:
        self._sampling = sampling
        self._end_ids = sorted(end_ids)
        self._generators = [random.Random(sampling.seed) for _ in range(requests)]

    def sample(self, logits: Tensor, position: int) -> list[int]:
        """Return the next token for each row of logits."""
        if position < len(self._sampling.forced):
            return [self._sampling.forced[position]] * len(logits)
        if position < self._sampling.min_tokens:
            logits = logits.clone()
            logits[:, self._end_ids] = -math.inf
        if self._sampling.temperature < _GREEDY_BELOW:
            return logits.argmax(1).tolist()
        probabilities, tokens = (
            (logits / self._sampling.temperature).softmax(1).sort(descending=True)
        )
        cumulative = probabilities.cumsum(1)
        nucleus_end = _first_reaching(cumulative, self._sampling.top_p * cumulative[:, -1:])
        draws = logits.new_tensor([[generator.random()] for generator in self._generators])
        ranks = _first_reaching(cumulative, draws * cumulative.gather(1, nucleus_end))
        return tokens.gather(1, ranks)[:, 0].tolist()


def _first_reaching(cumulative: Tensor, mass: Tensor) -> Tensor:
    return torch.searchsorted(cumulative, mass).clamp(max=cumulative.shape[1] - 1)


class Detokenizer:
    """One reply as it grows: its tokens, its text, and why it ended."""

    def __init__(
        self,
        tokenizer: Any,
        prompt_ids: list[int],
        *,
        end_ids: frozenset[int],
        stop: Sequence[str],
        min_tokens: int,
        max_tokens: int,
    ) -> None:
        self.token_ids: list[int] = []
        self.text = ""
        self.finish_reason: str | None = None
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        self._stop = stop
        self._min_tokens = min_tokens
        self._max_tokens = max_tokens
        # How a token is decoded can depend on those before it, as with a leading space.
        self._context = prompt_ids[-_CONTEXT_TOKENS:]
        self._undecoded: list[int] = []
        self._taken = 0

    def add(self, token: int) -> None:
        """Append a token, and finish at an EOS, a stop string or `max_tokens`."""
        if self._max_tokens == 0:
            self.finish("length")
            return
        self.token_ids.append(token)
        if token in self._end_ids:
            self.finish("stop")
            return
        self._undecoded.append(token)
        if len(self.token_ids) == self._max_tokens:
            self.finish("length")
        else:
            self._decode_pending()

    def finish(self, reason: str) -> None:
        self.finish_reason = reason
        self._decode_pending()

    def take_new_text(self) -> str:
        """Return the new text that can no longer turn out to be part of a stop string."""
        start, end = self._taken, len(self.text)
        if self.finish_reason is None:
            possible_stops = (
                at
                for at in range(start, end)
                if any(stop.startswith(self.text[at:]) for stop in self._stop)
            )
            end = next(possible_stops, end)
        self._taken = end
        return self.text[start:end]

    def _decode_pending(self) -> None:
        """Move whole characters into the text, and end it at the first stop string."""
        piece = self._decode(self._context + self._undecoded)[len(self._decode(self._context)) :]
        if not piece or (piece.endswith(_INCOMPLETE_CHARACTER) and self.finish_reason is None):
            return
        self._context, self._undecoded = self._undecoded, []
        known = len(self.text)
        self.text += piece
        if len(self.token_ids) >= self._min_tokens:
            starts = [self.text.find(stop, max(0, known - len(stop) + 1)) for stop in self._stop]
            if found := [start for start in starts if start >= 0]:
                self.text, self.finish_reason = self.text[: min(found)], "stop"

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text
