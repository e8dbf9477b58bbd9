"""Checkpoints for a server in this process, which are far too large to go in its requests."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from manifold.codecs.segments import Content
from manifold.engines.protocol import Checkpoints, Completion, Job


@dataclass
class Handoff:
    """What one request starts from, and what came of its first choice."""

    resume: Sequence[Content]
    checkpoint: bool
    first: tuple[Job, Completion] | None = None

    def stream(
        self, job: Job, run: Callable[[Job], Iterator[str | Completion]]
    ) -> Iterator[str | Completion]:
        """Run one choice's job from the checkpoint."""
        job = replace(job, resume=self.resume, checkpoint=self.checkpoint and self.first is None)
        for piece in run(job):
            if isinstance(piece, Completion):
                self.first = self.first or (job, piece)
            yield piece


@dataclass(frozen=True)
class SharedEngine:
    """What a gateway shares with the built-in engine's server, when one process runs both."""

    checkpoints: Checkpoints | None
    handoffs: dict[str, Handoff] = field(default_factory=dict)
    """By the `token` of each running request."""
