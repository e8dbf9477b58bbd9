"""What `capture` and `generate` return."""

from collections.abc import Sequence

from pydantic import ConfigDict, Field, SkipValidation

from manifold.schemas import display
from manifold.schemas.base import Record
from manifold.schemas.checkpoints import Checkpoint, ResumeMethod, ResumeReceipt
from manifold.schemas.memories import Recalled
from manifold.schemas.mounts import Receipt
from manifold.schemas.states import State, describe_spaces
from manifold.schemas.tensors import Array
from manifold.validation import counted, escape


class Run(Record):
    """One prompt's pass through an engine, as it was recorded."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    request_id: str = Field(description="The engine's id for the request, which is also a ref.")
    conversation: str = Field(description="The conversation that its turns went to.")
    text: str = Field(description="The reply; empty for a capture.")
    token_ids: list[int] | None = Field(description="The reply's tokens, if the engine gave them.")
    finish_reason: str | None = Field(description="Why the reply ended, as `stop` or `length`.")
    states: list[State] = Field(description="What was captured, lowest layer first.")
    receipts: list[Receipt] = Field(description="One for each mount.")
    warnings: list[str] = Field(description="From the engine, the mounts and the store.")
    resumed: ResumeMethod | None = Field(
        default=None, description="How the model got its history: `replay` is by reading it again."
    )
    resume_receipt: ResumeReceipt | None = Field(
        default=None, description="Which checkpoint that was, and how many tokens the engine read."
    )
    checkpoint: Checkpoint | None = Field(default=None, description="The one that was saved.")
    recalled: Recalled | None = Field(
        default=None, description="With `recall`: the passages, and how they were delivered."
    )
    logits: SkipValidation[Array | None] = Field(default=None, exclude=True, repr=False)
    """The logits, [tokens, vocabulary], if they were asked for. They are not stored."""

    @property
    def by_layer(self) -> dict[int, State]:
        """The captured States by their layer's number, as in `run.by_layer[9]`."""
        return {state.layer: state for state in self.states}

    def __repr__(self) -> str:
        """Describe the run without its words, which a log should not get by accident."""
        facts = [
            self.token_ids and counted(len(self.token_ids), "token"),
            counted(len(self.states), "State"),
            describe_spaces(state.space for state in self.states),
            self.receipts and counted(len(self.receipts), "mount"),
            self.recalled and f"{counted(len(self.recalled.passages), 'passage')} recalled",
            self.warnings and counted(len(self.warnings), "warning"),
        ]
        return escape(f"<Run {self.request_id}: {', '.join(str(fact) for fact in facts if fact)}>")

    __str__ = __repr__

    def _repr_html_(self) -> str | None:
        shown = self.states[-display.SHOWN :]
        return display.html_table(State._table(shown), repr(self)[1:-1]) if shown else None

    @staticmethod
    def _table(runs: Sequence["Run"]) -> list[dict[str, object]]:
        """Return a row for each run, which shows its deepest State."""
        deepest = [run.states[-1] for run in runs if run.states]
        rows = iter(State._table(deepest) if deepest else [])
        return [next(rows) if run.states else {"State": "none"} for run in runs]
