"""Make checkpoints of a history.

A checkpoint is not the cache that a reply left behind. That one may hold recalled text, mounts at
sampled positions, reasoning that the template will drop, and tokens that the reply's text does not
split into again. The history is read as the next request will have it, from where a parent or a
draft stops matching.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from manifold.codecs import segments
from manifold.codecs.segments import Identity, Segment
from manifold.engines.protocol import CacheUse, Job, SavedSegment
from manifold.engines.torch import compaction, resuming
from manifold.engines.torch.compaction import Compactor
from manifold.engines.torch.decoder import Decoder
from manifold.engines.torch.decoding import Batch
from manifold.engines.torch.mount_hooks import MountHooks
from manifold.engines.torch.requests import JobPlan
from manifold.engines.torch.resuming import Limit, Resumer, Resumption
from manifold.errors import TooLarge, Unverified


class TorchCheckpoints:
    """The `Checkpoints` of a torch model. That protocol documents each method."""

    def __init__(self, decoder: Decoder, resumer: Resumer) -> None:
        self._decoder = decoder
        self._resumer = resumer

    def identity(self) -> Identity:
        return self._resumer.identifier.of()

    def save(self, job: Job, draft: Segment | None = None) -> SavedSegment:
        kept, new, use = self._read(job, JobPlan.of_history(job, self._decoder), draft)
        return SavedSegment(new.encode() if new else b"", len(kept), use)

    def compact(self, job: Job, ratio: float) -> SavedSegment:
        ratio = compaction.validate_ratio(ratio)
        with self.compactor(job) as (compactor, use):
            budget = compactor.budget(ratio)
            scores = compactor.scores()
            content = compactor.encode(scores, compactor.levels(scores, budget), ratio)
        return SavedSegment(content, 0, use)

    @contextmanager
    def compactor(self, job: Job) -> Iterator[tuple[Compactor, CacheUse]]:
        """Restore the cache of a job's history, and hold the model while it is compacted."""
        decoder = self._decoder
        plan = JobPlan.of_history(job, decoder)
        kept, new, use = self._read(job, plan)
        chain = [*kept, new] if new else kept
        try:
            with decoder.lock, torch.inference_mode():
                yield Compactor(decoder, self._resumer.layout, job, plan, chain), use
        except torch.OutOfMemoryError as error:
            raise TooLarge(
                f"{decoder.device} ran out of memory while compacting {chain[-1].header.end:,} "
                "tokens. Free some, or compact an earlier turn."
            ) from error

    def _read(
        self, job: Job, plan: JobPlan, draft: Segment | None = None
    ) -> tuple[list[Segment], Segment | None, CacheUse]:
        """Return the job's segments that fit its history, and one for any rest of it."""
        resumer, layout, (request,) = self._resumer, self._resumer.layout, plan.requests
        end = len(request.input_ids)
        identity = resumer.identifier.of(plan, end)

        def match(chain: list[Segment | None], tokens: int) -> resuming.Match:
            limit = Limit(tokens, "it holds more than the history")
            return resumer.match(chain, request, identity, limit)

        chain = resuming.parse(job.resume)
        # A checkpoint must not rest on a segment with later turns' words, which may be erased.
        while (last := chain[-1] if chain else None) and last.header.end > end:
            if len(chain) == 1 and last.header.compaction:
                break
            chain.pop()
        found = match(chain, end)
        if found.tokens == end:
            return found.chain, None, found.use(end)
        kept = found.chain
        # A draft that starts earlier, as when a capture forced a replay, would repeat its parent.
        if draft and draft.header.start == found.tokens:
            found = max(found, match([*kept, draft], end - 1), key=lambda each: each.tokens)
        header = resumer.header(found, request.input_ids, end, identity)
        resumption = Resumption(layout, found.chain, found.use(end), header)
        writer = MountHooks(self._decoder, plan.mounts)
        with self._decoder.lock:
            new = Batch(self._decoder, plan, [request], writer, resumption).read_history()
        if new is None:
            raise Unverified(
                "A mount was not written at each of its tokens, so no checkpoint was made. Give "
                "the engine an uncompiled model."
            )
        if len(found.chain) > len(kept):
            new = segments.join(found.chain[-1], new)
        return kept, new, resumption.use
