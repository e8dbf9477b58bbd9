"""Give an engine the checkpoint that a request starts from, and save the next one.

`generate`, `checkpoint`, `compact` and the gateway share it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from manifold import limits
from manifold.codecs.segments import Content, Segment
from manifold.engines.protocol import (
    CacheUse,
    Capabilities,
    Checkpoints,
    Completion,
    Job,
    SavedSegment,
)
from manifold.errors import Damaged, Incompatible, ManifoldError
from manifold.runs.mounting import PreparedMount
from manifold.schemas.base import validated
from manifold.schemas.checkpoints import (
    Chain,
    Checkpoint,
    CheckpointDraft,
    ResumeReceipt,
    StoredFile,
    variant_of,
)
from manifold.schemas.exchanges import ChatRequest, CheckpointQuery
from manifold.schemas.turns import History


class CheckpointCalls(NamedTuple):
    """What checkpoints need of a store, be it local or remote."""

    history: Callable[[int], History]
    find: Callable[[CheckpointQuery], Chain]
    read: Callable[[StoredFile], Content]
    upload: Callable[[Content], list[StoredFile]]
    store: Callable[[CheckpointDraft], Checkpoint]


@dataclass
class Start:
    """Where one request starts: from nothing, until a checkpoint is loaded."""

    calls: CheckpointCalls
    capabilities: Capabilities
    model: str
    mounts: Sequence[PreparedMount] = ()
    """The caller's own. What recall mounts is no part of a history."""
    chain: Chain = field(default_factory=Chain)
    segments: Sequence[Content] = ()
    warnings: list[str] = field(default_factory=list)
    damage: str | None = None
    """Why the checkpoint that was found could not be read."""

    def require_engine(self) -> Checkpoints:
        """Return the engine's maker of checkpoints. Raises Incompatible if it has none."""
        if self.capabilities.checkpoints is None:
            lacking = next(self.capabilities.missing_for(Job([], checkpoint=True)))
            raise Incompatible(
                f"This engine cannot {lacking}. Run the model on the built-in engine, or resume "
                "from a State or a turn, which reads the history again."
            )
        return self.capabilities.checkpoints

    def load_compact(self, checkpoint_id: str, request: ChatRequest | None = None) -> None:
        """Load a compact checkpoint, with what was saved on it of a request's later turns.

        Nothing else will do for it, so its own damage raises.
        """
        self.require_engine()
        if not self._load(compact=checkpoint_id, request=request):
            return
        extension = self.chain.checkpoint
        if self._load(compact=checkpoint_id):
            raise Damaged(
                f"The compact checkpoint {self.chain.checkpoint} is damaged. Run `manifold verify "
                "--repair`, or remove it and compact its turn again.",
                [checkpoint_id],
            )
        self._note_damage(extension, "The later turns are")

    def load_exact(self, *, turn: int | None = None, request: ChatRequest | None = None) -> None:
        """Load the exact checkpoint nearest to a history's end, if the engine can use one."""
        if self.capabilities.checkpoints and self._load(turn=turn, request=request):
            self._note_damage(self.chain.checkpoint, "The history is")

    def receipt(self, use: CacheUse | None, *, is_resumed: bool) -> ResumeReceipt | None:
        """Say what the engine did with the history, if it was resumed or had a checkpoint."""
        found = self.chain.checkpoint
        if use is None or not (is_resumed or found):
            return ResumeReceipt(method="replay") if is_resumed else None
        reason = self.damage or use.reason
        return ResumeReceipt(
            method=use.kind,
            checkpoint=found.id if found and use.kind != "replay" else None,
            reused_tokens=use.reused,
            read_tokens=use.read,
            reason=reason and reason[: limits.LABEL_LENGTH],
        )

    def save(self, history: History, job: Job, draft: Segment | None = None) -> Checkpoint:
        """Save a history's checkpoint, under a job's adapters and chat options."""
        writes = [mount.write for mount in self.mounts]
        reading = Job([history.messages], writes=writes, adapters=job.adapters, chat=job.chat)
        saved = self.require_engine().save(replace(reading, resume=self.segments), draft)
        if not saved.content and self.chain.checkpoint:
            return self.chain.checkpoint
        return self._store(history, saved, mounted=self._prefixes())

    def save_after(self, reply: int, job: Job, done: Completion) -> Checkpoint | None:
        """Save a recorded reply's checkpoint. A failure is a warning, lest it cost the reply."""
        try:
            return self.save(self.calls.history(reply), job, done.draft)
        except ManifoldError as error:
            self.warnings.append(f"No checkpoint is saved. {error}")
            return None

    def compact(self, history: History, ratio: float, name: str | None) -> Checkpoint:
        """Save a compact checkpoint of a history, or of the compact one that it was named by."""
        saved = self.require_engine().compact(Job([history.messages], resume=self.segments), ratio)
        return self._store(history, saved, source=history.compact, name=name)

    def _note_damage(self, checkpoint: Checkpoint | None, what: str) -> None:
        self.damage = f"the checkpoint {checkpoint} is damaged"
        self.warnings.append(
            f"{what} read again, as {self.damage}. Run `manifold verify --repair`, or make that "
            "checkpoint again."
        )

    def _load(self, **asked: Any) -> bool:
        """Find a chain and read it. Returns whether it is damaged."""
        query = validated(CheckpointQuery, model=self.model, **asked)
        # A removal may rewrite a chain while it is read, which looks like damage.
        while (chain := self._find(query)) != self.chain:
            self.chain = chain
            try:
                self.segments = [self.calls.read(file) for file in chain.segments.values()]
            except Damaged:
                continue
            return False
        return chain.checkpoint is not None

    def _find(self, query: CheckpointQuery) -> Chain:
        """Prefer a checkpoint that fits the engine. Of another, the engine will say why not."""
        found = self.calls.find(query)
        if found.checkpoint is None or query.compact:
            return found
        identity = self.require_engine().identity()  # Not sooner, since it reads every weight.
        variant = variant_of(identity.weights, identity.dtype, self._prefixes())
        if found.variant == variant:
            return found
        fitting = self.calls.find(query.model_copy(update={"variant": variant}))
        return fitting if fitting.checkpoint else found

    def _prefixes(self) -> list[str]:
        return [mount.source.id for mount in self.mounts if mount.write.added_tokens]

    def _store(self, history: History, saved: SavedSegment, **details: Any) -> Checkpoint:
        draft = validated(
            CheckpointDraft,
            turn=history.key,
            model=self.model,
            parts=self.calls.upload(saved.content),
            parent=[None, *self.chain.segments][saved.follows],
            **details,
        )
        return self.calls.store(draft)
