"""What an engine is asked, and what it answers.

Positions are numbered as in a deposit: 0 is the last prompt token, which yields the reply's first
token; 1 is that token, fed back; -1 is the prompt token before the last. So a reply of n tokens
is sampled at positions 0 to n - 1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from manifold.schemas import names
from manifold.schemas.adapters import AdapterWeights
from manifold.schemas.literals import CapturePolicy, CaptureSpan, MountMode, Placement
from manifold.schemas.tensors import Array

CONTROL_FOLDER = ".manifold"
"""Inside a capture folder: the lock, and States on their way to the engine. Ingest passes it by."""

Chat = Sequence[Mapping[str, Any]]
"""OpenAI-style messages, each with a `role` and a `content`."""
Prompt = str | Chat


@dataclass(frozen=True, slots=True)
class Write:
    """A mount with its tensor in hand. It changes the output of block `layer`.

    `add` gives residual + alpha * row, and `replace` alpha * row. `first` and `all` write one row,
    at position 0 or at every sampled position. `ordered` writes row i at position i. `prefix`
    writes the rows over as many placeholders before the prompt. Chosen positions take one row for
    all, or a row each.
    """

    rows: Array
    layer: int
    mode: MountMode = "add"
    positions: Placement | tuple[int, ...] = "first"
    alpha: float = 1.0


@dataclass(frozen=True, slots=True)
class AdapterWrite:
    """A fitted adapter with its weights in hand. It acts before any write.

    It adds to the output of `module` at every token, or without one to the output of block
    `layer` at every sampled position.
    """

    name: str
    id: str
    weights: AdapterWeights
    layer: int
    module: str | None = None


def adapted_model_name(model: str, shifts: Sequence[AdapterWrite]) -> str:
    """An adapter makes another model, which is named as one with a PEFT adapter is."""
    parts = [f"{shift.name}-{shift.id[:8]}" for shift in shifts]
    return "+".join([names.short_model_name(model), *parts]) if parts else model


@dataclass(frozen=True, slots=True)
class CaptureParams:
    """What to keep of a request. None leaves the choice to the engine."""

    layers: tuple[int, ...] | Literal["all"] | None = None
    policy: CapturePolicy | None = None
    span: CaptureSpan = "reply"
    """`prompt` is the positions up to 0, and `reply` those from 0."""


@dataclass(frozen=True, slots=True)
class SamplingParams:
    max_tokens: int = 64
    """0 only reads the prompt."""
    min_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    forced: tuple[int, ...] = ()
    """The reply begins with these tokens, whatever the logits."""


@dataclass(frozen=True, slots=True)
class Job:
    """Prompts that run under the same settings. Nothing of one job outlives it."""

    prompts: Sequence[Prompt]
    sampling: SamplingParams = SamplingParams()
    capture: CaptureParams | None = CaptureParams()
    writes: Sequence[Write] = ()
    keep_logits: bool = False
    adapters: Sequence[AdapterWrite] = ()


@dataclass(frozen=True, slots=True)
class MountCount:
    """What the engine's own counter says of one write in one request."""

    applied: int | None
    doubt: str | None = None
    """Why the count proves nothing, even if it is the expected one."""


@dataclass(slots=True)
class Completion:
    request_id: str | None
    """None if a mounted request failed before it had one; `failure` then says why."""
    text: str = ""
    finish_reason: str | None = None
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    sampled: int | None = None
    """How many positions were sampled at, which is what a mount on `all` must count."""
    deposit: bytes | None = None
    """A sigcap file."""
    deposit_name: str = ""
    counts: list[MountCount] = field(default_factory=list)
    """One for each of the job's writes."""
    adapter_counts: list[MountCount] = field(default_factory=list)
    """One for each of its adapters: the tokens that it changed."""
    logits: Array | None = None
    """[sampled, vocabulary] float32, before temperature, if the job keeps them."""
    warnings: list[str] = field(default_factory=list)
    failure: Exception | None = None


@dataclass(frozen=True, slots=True)
class ModelCard:
    """What an engine runs. None is what it does not tell."""

    model: str
    """The string by which a store knows this model."""
    engine: str
    width: int | None = None
    blocks: int | None = None
    architecture: str | None = None
    tokenizer: str | None = None
    is_unnamed_adapter: bool = False
    """Its deposits name only the model under the adapter, so a store must file them itself."""


class Engine(Protocol):
    def describe(self) -> ModelCard: ...

    def run(self, job: Job) -> list[Completion]:
        """A completion for each prompt, in order.

        A job that the engine cannot do as asked is refused before anything runs.
        """
        ...


class TokenScores(NamedTuple):
    """One value for each scored token."""

    logprob: Array
    is_top: Array
    kl: Array
    """KL(untouched ‖ these logits)."""
