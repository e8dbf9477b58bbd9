"""The interface of an engine: the jobs that it takes, its answers, and its capabilities.

Positions are numbered as in a deposit: 0 is the last prompt token, which yields the reply's first
token; 1 is that token, fed back; -1 is the prompt token before the last. So a reply of n tokens
is sampled at positions 0 to n - 1.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from manifold import validation
from manifold.codecs import segments, wire
from manifold.errors import InvalidInput
from manifold.schemas import names
from manifold.schemas.adapters import AdapterWeights
from manifold.schemas.literals import CapturePolicy, CaptureSpan, MountMode, Placement
from manifold.schemas.tensors import Array

CONTROL_FOLDER = ".manifold"
"""The subfolder of a capture folder that holds the lock and exported States. Ingest skips it."""

Chat = Sequence[Mapping[str, Any]]
"""OpenAI-style messages, each with a `role` and a `content`."""
Prompt = str | Chat


def is_prefilled(prompt: Prompt) -> bool:
    """Return whether the reply is to go on with the last message, which then has `prefix` set."""
    return not isinstance(prompt, str) and bool(prompt[-1].get("prefix"))


@dataclass(frozen=True, slots=True)
class Write:
    """A mount with its tensor loaded. It changes the output of block `layer`.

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
    follows: str | None = None
    """With this, a `prefix` goes over placeholders that the caller has put in a message.

    There is `Capabilities.placeholder` once for each row, right after this text. Unless the prompt
    holds the two together exactly once, the job is refused.
    """

    @property
    def added_tokens(self) -> int:
        """How many placeholders the engine puts before the prompt for it."""
        return len(self.rows) if self.positions == "prefix" and self.follows is None else 0


@dataclass(frozen=True, slots=True)
class AdapterWrite:
    """A fitted adapter with its weights loaded. It acts before any `Write`.

    It adds to the output of `module` at every token, or without one to the output of block
    `layer` at every sampled position.
    """

    name: str
    id: str
    weights: AdapterWeights
    layer: int
    module: str | None = None


def adapted_model_name(model: str, adapters: Sequence[AdapterWrite]) -> str:
    """Name the model that fitted adapters make of `model`, as one with a PEFT adapter is named."""
    parts = [f"{adapter.name}-{adapter.id[:8]}" for adapter in adapters]
    return "+".join([names.short_model_name(model), *parts]) if parts else model


@dataclass(frozen=True, slots=True)
class CaptureParams:
    """Which residuals of a request to keep. None leaves the choice to the engine."""

    layers: tuple[int, ...] | Literal["all"] | None = None
    policy: CapturePolicy | None = None
    span: CaptureSpan = "reply"
    """`prompt` is the positions up to 0, and `reply` those from 0."""

    def resolve(self, blocks: int) -> wire.Capture:
        """Check the settings against a model's depth. The default is the last row of the last."""
        match self.layers:
            case None:
                layers = {blocks - 1}
            case "all":
                layers = set(range(blocks))
            case [_, *_] as asked:
                layers = {
                    validation.whole_number(each, "A layer", -1, blocks - 1) for each in asked
                }
            case other:
                raise InvalidInput(
                    f"The layers to capture are 'all' or some numbers, not "
                    f"{validation.quoted(other)}."
                )
        policy = "last" if self.policy is None else self.policy
        return wire.Capture(
            layers=sorted(layers),
            policy=validation.one_of(policy, CapturePolicy, "capture policy"),
            span=validation.one_of(self.span, CaptureSpan, "span"),
        )


@dataclass(frozen=True, slots=True)
class TracedText:
    """A message that a memory trace holds."""

    text: str
    """Its text as a turn has it. With an empty one, the message is only passed over."""
    before: str = ""
    """What the caller has put in the message before that text, which the trace leaves out."""
    after: str = ""
    """What the caller has put after it."""


@dataclass(frozen=True, slots=True)
class MemoryParams:
    """Asks for a memory trace: the rows that spell the prompt's last messages, and the reply."""

    texts: Sequence[TracedText]
    """One for each of those messages, in order. A prompt that is text is one message."""
    layer: int = 0
    """The earlier the layer, the more of a fact its rows bring back; see docs/studies/memory.md."""


@dataclass(frozen=True, slots=True)
class ChatOptions:
    """What a chat template is given beside the messages, in the shapes of OpenAI's API."""

    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How to choose a reply's tokens, and when to end it."""

    max_tokens: int = 64
    """With 0, the prompt is read and nothing is generated."""
    min_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    forced: tuple[int, ...] = ()
    """The reply begins with these tokens, whatever the logits."""


@dataclass(frozen=True, slots=True)
class Job:
    """Prompts that run under the same settings. No setting or mount outlives the job."""

    prompts: Sequence[Prompt]
    sampling: SamplingParams = SamplingParams()
    capture: CaptureParams | None = CaptureParams()
    writes: Sequence[Write] = ()
    keep_logits: bool = False
    adapters: Sequence[AdapterWrite] = ()
    memory: MemoryParams | None = None
    """A second capture, for a job of one prompt."""
    raw_captures: Sequence[wire.Capture] = ()
    """Further captures, which come back as rows and not as deposits."""
    chat: ChatOptions | None = None
    resume: Sequence[segments.Content] = ()
    """A checkpoint's segments, the oldest first. Each prompt is still given whole.

    The engine skips as much of a prompt as it can without changing any result. A compact
    checkpoint is used whole, or the job is refused. A raw capture's `tail`, which is meant for new
    messages, reaches no further back than the end of a checkpoint that the prompt goes on from.
    """
    checkpoint: bool = False
    """Return a `draft` with each completion, so that saving need not read the prompt again."""


@dataclass(frozen=True, slots=True)
class CacheUse:
    """How much of a prompt came from a checkpoint, and how much the model read."""

    kind: Literal["replay", "checkpoint", "compact"]
    reused: int
    read: int
    reason: str | None = None
    """Why the checkpoint was used only in part or not at all, as a clause."""


@dataclass(frozen=True, slots=True)
class SavedSegment:
    """The last segment of a new checkpoint."""

    content: bytes
    """Empty if the first `follows` segments already hold the history, and no more."""
    follows: int
    """How many of the job's segments come before it. With 0 it stands alone."""
    use: CacheUse


@dataclass(frozen=True, slots=True)
class MountCount:
    """How often the engine applied one mount in one request, by its own counter."""

    applied: int | None
    doubt: str | None = None
    """Why the count proves nothing, even if it is the expected one."""


@dataclass(slots=True)
class Completion:
    """An engine's answer to one prompt: the reply, its deposit and its mounts' counts."""

    request_id: str | None
    """None if a mounted request failed before it had one; `failure` then says why."""
    text: str = ""
    finish_reason: str | None = None
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    sampled: int | None = None
    """How many positions were sampled at, which is what a mount on `all` must count."""
    deposit: bytes | None = None
    """The captured residuals, as a sigcap file."""
    deposit_name: str = ""
    counts: list[MountCount] = field(default_factory=list)
    """One for each of the job's writes."""
    adapter_counts: list[MountCount] = field(default_factory=list)
    """One for each of the job's adapters, counting the tokens that it changed."""
    logits: Array | None = None
    """[sampled, vocabulary] float32, before temperature, if the job keeps them."""
    warnings: list[str] = field(default_factory=list)
    failure: Exception | None = None
    reasoning: str | None = None
    """Reasoning that the engine gave apart from the text."""
    memory_deposit: bytes | None = None
    """The memory trace, as a sigcap file, unless none of its texts has rows."""
    raw_captures: list[wire.CapturedRows | None] = field(default_factory=list)
    """One for each of the job's."""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """In OpenAI's shape. `text` is without them."""
    extra_sampling: Mapping[str, float] = field(default_factory=dict)
    """Sampling settings that were sent beside the job's, which the reply's turn records too."""
    cache_use: CacheUse | None = None
    """None from an engine that has no checkpoints."""
    draft: segments.Segment | None = None
    """For `Checkpoints.save`, if the job asks. It may hold what recall put in: never store it."""

    def deposits(self) -> list[tuple[str, bytes]]:
        """Return the name and the content of each deposit, the usual one first."""
        named = [(self.deposit_name, self.deposit), ("", self.memory_deposit)]
        return [(name, content) for name, content in named if content]


@dataclass(frozen=True, slots=True)
class ModelCard:
    """The model that an engine runs. A field is None if the engine does not report it."""

    model: str
    """The string by which a store knows this model."""
    engine: str
    width: int | None = None
    blocks: int | None = None
    architecture: str | None = None
    tokenizer: str | None = None
    is_unnamed_adapter: bool = False
    """Its deposits name only the base model, so a store must file them under `model` itself."""


class Tokenizer(Protocol):
    """The model's own tokenizer."""

    def tokenize(self, text: str) -> list[int]:
        """Return the token ids of `text` as it would stand in a reply, with no special tokens."""

    def token_text(self, token_id: int) -> str:
        """Return the text of one token, with any leading space."""


class HookPoint(Protocol):
    """A layer of the residual stream, whose input is its output, or a projection in a block."""

    @property
    def layer(self) -> int:
        """The layer, or the number of the block that holds the projection."""

    @property
    def widths(self) -> tuple[int, int]:
        """The width of the input, and of the output."""

    @property
    def is_transposed(self) -> bool:
        """Whether the projection keeps its weights as [in, out], as GPT-2's do."""

    def activations(self, tokens: list[int]) -> tuple[Array, Array]:
        """Run the model on `tokens`, and return the float32 input and output here at each."""

    def project(self, inputs: Array) -> Array:
        """Return the projection's float32 output for each row. A residual layer has none."""


class TokenScores(NamedTuple):
    """How a model scored given tokens. Each field has one value for each token."""

    logprob: Array
    is_top: Array
    """Whether the token was the likeliest."""
    kl: Array
    """KL(the untouched model ‖ this one)."""


class TokenScorer(Protocol):
    """Scores given tokens under each of some adapters."""

    def score(self, tokens: list[int], start: int, zero: int) -> list[TokenScores]:
        """Score `tokens[start:]` on the untouched model, and then under each adapter alone.

        The token at index `zero` is position 0, from which a residual adapter acts.
        """


class ModelInternals(Protocol):
    """Direct access to a model. Texts run one at a time, so that no result depends on a batch."""

    @property
    def card(self) -> ModelCard: ...

    @property
    def context_length(self) -> int:
        """The most tokens that the model reads."""

    @property
    def loaded_from(self) -> str | None:
        """The hub id or folder that loads the same model again, if there is one."""

    @property
    def is_multimodal(self) -> bool:
        """Whether its family has both a multimodal class and one for text alone."""

    def fingerprint(self) -> dict[str, str]:
        """Hash the model's weights as each 16-bit dtype would hold them.

        Two loads of one checkpoint agree on every dtype that both have a hash for.
        """

    def encode(
        self, prompt: Prompt, reply: str | None = None, *, any_length: bool = False
    ) -> tuple[list[int], int]:
        """Return the tokens of the prompt and the reply together, and how many are the prompt's.

        Raises TooLarge if they exceed the context, unless `any_length` is set.
        """

    def hook_point(self, layer: int | None, module: str | None) -> HookPoint:
        """Find the projection called `module`, or without one the residual stream at `layer`."""

    def scorer(self, adapters: Sequence[AdapterWrite]) -> TokenScorer:
        """Load adapters for scoring. Raises Incompatible if one does not fit the model."""

    def unembed(self, residuals: Array) -> Array:
        """Return the float32 logits that the model gives if these rows leave its last block."""


class Checkpoints(Protocol):
    """Makes checkpoints. A job here has one prompt: a history, with its last reply.

    Its `resume`, `chat`, `writes` and `adapters` count, and nothing is generated or captured.
    Both calls raise Incompatible for a model with a kind of cache that cannot be saved.
    """

    def identity(self) -> segments.Identity:
        """Return what a checkpoint without mounts must match. The first call reads every weight."""

    def save(self, job: Job, draft: segments.Segment | None = None) -> SavedSegment:
        """Save what the history's next request will begin with, beyond what `resume` holds.

        `draft` is from a completion of a job with the same `resume`. It only saves time.
        """

    def compact(self, job: Job, ratio: float) -> SavedSegment:
        """Shrink the history's cache to 1/`ratio` of its bytes, in a segment that stands alone."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    """What an engine can do. The defaults are the least that an engine with States does."""

    states: bool = True
    """It can capture. Without this it only generates, and a job's default capture is skipped."""
    placements: tuple[Placement, ...] = ("first", "all")
    """The named positions at which it can mount."""
    chosen_positions: bool = False
    """It can mount at a list of positions."""
    stacked_mounts: bool = False
    """It can hold several mounts at once."""
    embedding: bool = False
    """It can capture and mount at layer -1."""
    whole_prompt: bool = False
    """It can capture all of a prompt, with or without a reply, and not just its last token."""
    adapters: bool = False
    """It can mount fitted adapters."""
    logits: bool = False
    """It can return the logits of every sampled position."""
    forced_tokens: bool = False
    """It can begin a reply with given tokens."""
    memory: bool = False
    """It can capture a memory trace."""
    placeholder: str | None = None
    """The text of one placeholder token, if it can mount over a run of them in a message."""
    raw_captures: bool = False
    """It can take a job's `raw_captures`."""
    chat_options: bool = False
    """It can take a job's `chat`, and returns tool calls."""
    tokenizer: Tokenizer | None = None
    internals: ModelInternals | None = None
    checkpoints: Checkpoints | None = None
    """Without this, a job's `resume` and `checkpoint` are refused, so the caller must replay."""
    versions: Callable[[], dict[str, str]] | None = None
    """Returns what the engine's numbers depend on, beyond the model's name."""

    def can_mount(self, positions: Placement | Sequence[int], layer: int) -> bool:
        """Return whether the engine can mount at these positions of this layer."""
        return self._can_place(positions) and (layer >= 0 or self.embedding)

    def can_capture_prompt(self, policy: str | None) -> bool:
        """Return whether the engine can capture a prompt, with no reply, under this policy."""
        return self.states and (self.whole_prompt or policy in (None, "last"))

    def missing_for(self, job: Job) -> Iterator[str]:
        """Yield each thing in `job` that the engine cannot do, as a phrase to follow "cannot"."""
        yield from self._missing_mounts(job.writes)
        yield from self._missing_captures(job)
        if job.adapters and not self.adapters:
            yield "mount a fitted adapter"
        if job.keep_logits and not self.logits:
            yield "hand out logits"
        if job.sampling.forced and not self.forced_tokens:
            yield "force a reply's tokens"
        if job.chat and not self.chat_options:
            yield "take tools or a template's options from a job"
        if (job.resume or job.checkpoint) and not self.checkpoints:
            yield "save or load a checkpoint, since its cache is out of Manifold's reach"

    def _missing_mounts(self, writes: Sequence[Write]) -> Iterator[str]:
        if writes and not self.placements:
            yield "mount a State"
        if len(writes) > 1 and not self.stacked_mounts:
            yield "hold more than one mount"
        for write in writes:
            if not self._can_place(write.positions):
                listed = " or ".join(f"`{placement}`" for placement in self.placements)
                yield f"mount anywhere but at {listed} positions"
            elif write.follows is not None and self.placeholder is None:
                yield "mount over placeholders inside a message"
            if write.layer < 0 and not self.embedding:
                yield "write to the embedding"

    def _missing_captures(self, job: Job) -> Iterator[str]:
        capture, generates = job.capture or CaptureParams(), job.sampling.max_tokens > 0
        if not self.states and (capture != CaptureParams() or not generates):
            yield "capture a State"
        if isinstance(capture.layers, tuple) and -1 in capture.layers and not self.embedding:
            yield "capture the embedding"
        if not generates and not self.can_capture_prompt(capture.policy):
            yield "capture more of a prompt than its last token"
        if generates and capture.span != "reply" and not self.whole_prompt:
            yield "capture the prompt while it generates"
        if job.memory and not self.memory:
            yield "capture a memory trace"
        if job.raw_captures and not self.raw_captures:
            yield "return a capture's rows without a deposit"

    def _can_place(self, positions: Placement | Sequence[int]) -> bool:
        return positions in self.placements if isinstance(positions, str) else self.chosen_positions


class Engine(Protocol):
    """Runs a model: it generates, captures, mounts, and counts each mount's writes."""

    @property
    def capabilities(self) -> Capabilities:
        """What this engine can do. Ask this, and never for the engine's class."""

    def describe(self) -> ModelCard:
        """Return the card of the model that the engine runs."""

    def run(self, job: Job) -> list[Completion]:
        """Return a completion for each prompt, in order.

        A job that the engine cannot do as asked is refused before anything runs.
        """


def capabilities_of(engine: object) -> Capabilities:
    """Return the capabilities of an unchecked argument, or the least if it declares none."""
    declared = getattr(engine, "capabilities", None)
    return declared if isinstance(declared, Capabilities) else Capabilities()
