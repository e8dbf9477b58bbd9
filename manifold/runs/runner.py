"""`capture`, `generate` and `checkpoint`: check the arguments, run the engine, and record.

A mount is judged only after the run is recorded, so an unverified one still leaves its receipt.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, fields, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from manifold import validation
from manifold.codecs import chat, memory_frame, message_shapes
from manifold.engines.protocol import (
    CaptureParams,
    Completion,
    Engine,
    Job,
    ModelCard,
    Prompt,
    SamplingParams,
    capabilities_of,
    is_prefilled,
)
from manifold.errors import Incompatible, InvalidInput, NotFound
from manifold.ingest.sources import SourceFile, prompts_of
from manifold.progress import bar
from manifold.runs import checkpointing, delivery, mounting, resuming
from manifold.runs.delivery import Delivery
from manifold.runs.mounting import RunStore
from manifold.schemas import names
from manifold.schemas.base import Record, validated
from manifold.schemas.checkpoints import Checkpoint
from manifold.schemas.exchanges import (
    ASSISTANT,
    ChatRequest,
    Exchange,
    MemoryQuery,
    Message,
    Recorded,
    Recording,
)
from manifold.schemas.literals import MEMORY_TIER, CapturePolicy, CaptureSpan, DeliveryMode
from manifold.schemas.memories import FoundPassages
from manifold.schemas.mounts import MountReport, Mounts, require_verified, split_mounts
from manifold.schemas.runs import Run
from manifold.schemas.scopes import Scope
from manifold.schemas.turns import ChatHistory, History, SamplingSettings
from manifold.storage import checkpoints, refs

Layers = int | Iterable[int] | Literal["all"] | None
Table = Any
"""A data frame, Arrow data, a dict of columns, dicts that are rows, or a file's `Path`."""

_log = logging.getLogger("manifold")
_PROMPTS_PER_COMMIT = 64


def _sorted_layers(layers: Any) -> Any:
    if layers is None or isinstance(layers, str):
        return layers
    listed = layers if isinstance(layers, Iterable) else [layers]
    return tuple(sorted({validation.layer_number(layer) for layer in listed}))


def _conversation_name(name: str) -> str:
    return validation.label(name, "A conversation")


class RunOptions(Record):
    """A run's capture and sampling settings, validated. `Store.generate` documents each."""

    model_config = ConfigDict(extra="forbid")

    layers: Annotated[
        Annotated[tuple[int, ...], Field(min_length=1)] | Literal["all"] | None,
        BeforeValidator(_sorted_layers),
    ] = None
    policy: CapturePolicy | None = None
    span: CaptureSpan = "reply"
    max_tokens: int = Field(default=64, ge=1)
    min_tokens: int = Field(default=0, ge=0)
    temperature: float = Field(default=0, ge=0, allow_inf_nan=False)
    top_p: float = Field(default=1, gt=0, le=1)
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    stop: Annotated[
        tuple[str, ...], BeforeValidator(lambda s: [s] if isinstance(s, str) else s)
    ] = ()
    forced: tuple[int, ...] = ()
    logits: bool = False
    recall: bool = False
    deliver: DeliveryMode | None = None
    checkpoint: bool = False

    def require_consistent(self) -> None:
        """Raise InvalidInput if the settings for recall do not go with the others."""
        if self.deliver and not self.recall:
            raise InvalidInput("`deliver` says how to deliver what is recalled. Set `recall` too.")
        if self.recall and self.policy == "all" and self.span != "reply":
            raise InvalidInput(
                "A trace of the prompt would store the recalled words again. Capture the span "
                "`reply`, or leave `recall` out."
            )

    def wants_memory_trace(self) -> bool:
        """Return false if the caller has chosen what to capture, and is not using memory."""
        return self.recall or self.capture() == CaptureParams()

    def capture(self) -> CaptureParams:
        return CaptureParams(self.layers, self.policy, self.span)

    def settings(self) -> SamplingSettings:
        """Return the sampling settings in the form that is stored on the reply's turn."""
        return validated(
            SamplingSettings, **asdict(self.sampling()) | {"forced": self.forced or None}
        )

    def sampling(self) -> SamplingParams:
        """Return the sampling settings in the form that an engine takes."""
        return SamplingParams(
            **{each.name: getattr(self, each.name) for each in fields(SamplingParams)}
        )


class Shrinking(Record):
    """The ratio of `Store.compact`, validated."""

    ratio: float = Field(gt=1, allow_inf_nan=False)


class Place(Record):
    """Where a reply belongs, validated. `Store.generate` documents each field."""

    scope: Scope | None
    conversation: Annotated[str, AfterValidator(_conversation_name)] | None
    resume: str | None
    parent: str | None
    name: str | None


class StoreCalls(NamedTuple):
    """The store's calls. Those for a conversation's history and a ref's also take the scope."""

    conversation: Callable[[str, str], ChatHistory]
    ref: Callable[[str, str | None], History]
    passages: Callable[[MemoryQuery], FoundPassages]
    checkpoints: checkpointing.CheckpointCalls


def generate(
    store: RunStore,
    engine: Engine,
    prompt: Prompt,
    mounts: Mounts,
    place: Place,
    options: RunOptions,
    calls: StoreCalls,
) -> Run:
    """Generate and record one reply. `Store.generate` documents the arguments."""
    options.require_consistent()
    scope, name = place.scope, place.name
    details: dict[str, Any] = {"scope": scope, "conversation": place.conversation}
    details["name"] = None if name is None else require_free_name(store, name, scope)
    if options.recall and isinstance(prompt, str) and place.conversation is None:
        prompt = [{"role": "user", "content": prompt}]
    resumed = None if place.resume is None else calls.ref(place.resume, scope or "")
    prompt, given = _with_history(prompt, place, resumed, calls)
    details |= given
    settings = options.settings()
    prompt = _with_prefill(prompt)
    details["prefilled"] = is_prefilled(prompt)

    states, adapters = split_mounts(mounts)
    card, adapter_writes = mounting.prepare_adapters(store, describe(engine), adapters)
    if place.parent is not None:
        state = store.get(place.parent, scope=scope or "")
        mounting.require_same_model(store, card, state)
        details["parent"] = state.id
    prepared = [mounting.prepare(store, card, mount, scope) for mount in states]
    for each in prepared:
        each.require_reached(options.max_tokens)
    capabilities = capabilities_of(engine)
    if name is not None and not capabilities.states:
        raise Incompatible("This engine leaves no State to name. Leave the name out.")
    if not adapter_writes:
        _declare_model(store, card)

    request = {key: details[key] for key in details.keys() & ChatRequest.model_fields}
    start = checkpointing.Start(calls.checkpoints, capabilities, card.model, prepared)
    if options.checkpoint:
        start.require_engine()
    if resumed and resumed.compact:
        start.load_compact(resumed.compact, validated(ChatRequest, model=card.model, **request))
    elif resumed or any(message.speaker == ASSISTANT for message in details["messages"]):
        start.load_exact(request=validated(ChatRequest, model=card.model, **request))

    memory = Delivery()
    if options.recall:
        found = calls.passages(validated(MemoryQuery, model=card.model, **request)).passages
        memory = delivery.plan(
            store, card, capabilities, _messages(prompt), found, options.deliver, scope
        )
    writes = [*(each.write for each in prepared), *memory.writes]
    job = Job(
        [prompt], options.sampling(), options.capture(), writes, options.logits, adapter_writes
    )
    if not isinstance(prompt, str):
        job = _with_memory(
            job, memory, details, capabilities.memory and options.wants_memory_trace()
        )
    job = replace(job, resume=start.segments, checkpoint=options.checkpoint)
    (done,) = engine.run(job)
    if adapter_writes:  # Only now, as an engine may refuse them, and then that model never ran.
        _declare_model(store, card)

    requests = [done.request_id] if done.request_id else []
    reports = mounting.adapter_reports(card, adapter_writes, writes, done) + [
        each.report(requests, done.sampled, count, done.warnings)
        for each, count in zip(prepared, done.counts[: len(prepared)], strict=True)
    ]
    reports += memory.reports(requests, done.counts[len(prepared) :])
    if done.failure is not None:
        store.backend.record_exchanges(Recording(mounts=reports), [])
        raise done.failure
    prefill = details["messages"][-1] if details["prefilled"] else None
    reply, reasoning = chat.split_reply(chat.escape_surrogates(done.text), done.reasoning, prefill)
    details |= {"reply": reply, "reasoning": reasoning, "finish_reason": done.finish_reason}
    details["sampling"] = settings.model_copy(update=done.extra_sampling)
    details["resumed"] = start.receipt(done.cache_use, is_resumed=resumed is not None)
    exchange = _exchange(card, done, recalled=memory.spans(), **details)
    recorded = _record(store, card, [exchange], [done], reports)
    require_verified(recorded.receipts)
    saved = start.save_after(recorded.turns[0], job, done) if options.checkpoint else None
    (run,) = _runs([exchange], [done], recorded, [*memory.warnings, *start.warnings])
    recalled = memory.result() if options.recall else None
    return run.model_copy(update={"recalled": recalled, "checkpoint": saved})


def checkpoint(
    store: RunStore,
    engine: Engine,
    history: History,
    calls: checkpointing.CheckpointCalls,
    ratio: float | None = None,
    name: str | None = None,
) -> Checkpoint:
    """Save the checkpoint of a history: an exact one, or with a `ratio` a compact one."""
    card = describe(engine)
    start = checkpointing.Start(calls, capabilities_of(engine), card.model)
    start.require_engine()
    name = None if name is None else require_free_name(store, name, history.scope)
    _declare_model(store, card)
    if ratio and history.compact:
        start.load_compact(history.compact)
    else:
        start.load_exact(turn=history.key)
    for warning in start.warnings:
        _log.warning("%s", warning)
    return start.compact(history, ratio, name) if ratio else start.save(history, Job([]))


def capture(
    store: RunStore,
    engine: Engine,
    prompts: str | Iterable[Prompt] | Table,
    text_column: str | None,
    layers: Layers,
    policy: CapturePolicy,
    given_names: str | Iterable[str | None] | None,
    progress: Callable[[int, int], None] | None,
    *,
    as_chats: bool,
) -> list[Run]:
    """Capture and record each prompt. `Store.capture` documents the arguments."""
    options = validated(RunOptions, layers=layers, policy=policy, span="prompt")
    table = prompts_of(prompts, text_column)
    listed = [
        [{"role": "user", "content": prompt}] if as_chats and isinstance(prompt, str) else prompt
        for prompt in table.prompts
    ]
    given = _free_names(store, given_names, len(listed))
    details = [
        {"messages": _messages(prompt), "name": name, "metadata": labels}
        for prompt, name, labels in zip(listed, given, table.labels, strict=True)
    ]
    card = describe(engine)
    _declare_model(store, card)
    job = Job([], SamplingParams(max_tokens=0), options.capture())
    runs: list[Run] = []
    needs_bar = progress is None and len(listed) > _PROMPTS_PER_COMMIT
    with bar("Capturing") if needs_bar else nullcontext(progress) as report:
        for start in range(0, len(listed), _PROMPTS_PER_COMMIT):
            done = engine.run(replace(job, prompts=listed[start : start + _PROMPTS_PER_COMMIT]))
            exchanges = [
                _exchange(card, each, reply=None, **details[number])
                for number, each in enumerate(done, start)
            ]
            runs += _runs(exchanges, done, _record(store, card, exchanges, done, []), [])
            if report:
                report(len(runs), len(listed))
    return runs


def require_free_name(store: RunStore, name: str, scope: str | None = None) -> str:
    """Validate a new name and return it. Raises Conflict if this scope knows it."""
    name = names.valid_name(name)
    with suppress(NotFound):
        raise refs.name_taken(name, store.get(name, scope=scope or ""))
    for holder in store.checkpoints(name=name, scope=scope or ""):
        raise checkpoints.name_taken(name, holder.id)
    return name


def describe(engine: Engine) -> ModelCard:
    """Return an engine's model. Raises InvalidInput if that is no engine."""
    is_engine = hasattr(engine, "describe") and hasattr(engine, "run")
    if not is_engine or isinstance(engine, type):
        raise InvalidInput(
            f"{validation.quoted(engine)} is not an engine. Pass manifold.TorchEngine(model) or "
            "manifold.VllmEngine(url), and then the prompt."
        )
    return engine.describe()


def _with_history(
    prompt: Prompt, place: Place, resumed: History | None, calls: StoreCalls
) -> tuple[Prompt, dict[str, Any]]:
    """Return all that the model is to read, and the exchange's fields that record it."""
    own = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if resumed:
        earlier, messages = resuming.without_repeat(resumed.messages, _messages(own))
        whole = resuming.splice(earlier, own, resuming.role_of)
        return whole, {"messages": messages, "resumes": resumed.key}
    if place.conversation is None or not isinstance(prompt, str):
        return prompt, {"messages": _messages(prompt)}
    history = calls.conversation(place.conversation, place.scope or "")
    whole = [*chat.to_messages((turn.speaker, turn.text) for turn in history.messages), *own]
    return whole, {"messages": _messages(whole), "continues": history.turns}


def _with_memory(job: Job, memory: Delivery, details: dict[str, Any], is_traced: bool) -> Job:
    """Put the frame in a job's chat, and ask for the memory trace of the caller's new messages."""
    if memory.frame:
        chat_messages = message_shapes.as_chat(job.prompts[0])
        job = replace(job, prompts=[memory_frame.put_in(chat_messages, memory.frame)])
    own = details["messages"][-1:] if details.get("continues") else details["messages"]
    return (
        replace(job, memory=memory.memory(own, prefilled=details["prefilled"]))
        if is_traced
        else job
    )


def _with_prefill(prompt: Prompt) -> Prompt:
    """Mark a last message of the assistant's as the reply's start, unless it says otherwise."""
    if isinstance(prompt, str):
        return prompt
    *earlier, last = prompt
    is_open = last.get("role") == ASSISTANT and not last.get("tool_calls")
    return [*earlier, {"prefix": True, **last}] if is_open else prompt


def _messages(prompt: Prompt) -> list[Message]:
    if isinstance(prompt, str):
        return [validated(Message, speaker="user", text=prompt)]
    return chat.parse_messages(prompt)


def _free_names(
    store: RunStore, given: str | Iterable[str | None] | None, count: int
) -> list[str | None]:
    if given is None:
        return [None] * count
    listed = [given] if isinstance(given, str) else list(given)
    keys = [names.name_key(names.valid_name(name)) for name in listed if name is not None]
    if len(listed) != count or len(set(keys)) < len(keys):
        raise InvalidInput(
            f"There are {validation.counted(count, 'prompt')} and {len(set(keys))} different "
            "names. Give each prompt a name of its own."
        )
    return [name and require_free_name(store, name) for name in listed]


def _declare_model(store: RunStore, card: ModelCard) -> None:
    """Declare the model, so that one that the store would refuse is refused before the work."""
    if card.width is None:
        mounting.stored_model_name(store, card.model)
    else:
        store.declare_model(card.model, card.width, card.blocks, card.architecture)


def _exchange(card: ModelCard, done: Completion, **details: Any) -> Exchange:
    return validated(
        Exchange,
        model=card.model,
        request_id=done.request_id,
        tokenizer=card.tokenizer,
        prompt_token_ids=done.prompt_token_ids,
        token_ids=done.token_ids,
        deliberate=all(message.speaker != ASSISTANT for message in details["messages"]),
        **details,
    )


def _omitted_warnings(exchange: Exchange) -> list[str]:
    warning = chat.omitted_warning(kind for each in exchange.messages for kind in each.omitted)
    return [warning] if warning else []


def _record(
    store: RunStore,
    card: ModelCard,
    exchanges: list[Exchange],
    done: Sequence[Completion],
    reports: list[MountReport],
) -> Recorded:
    deposits = [
        SourceFile(name, "deposit", content) for each in done for name, content in each.deposits()
    ]
    as_model = card.model if card.is_unnamed_adapter else None
    recording = Recording(exchanges=exchanges, mounts=reports, as_model=as_model)
    return store.backend.record_exchanges(recording, deposits)


def _runs(
    exchanges: list[Exchange], done: Sequence[Completion], recorded: Recorded, warnings: list[str]
) -> list[Run]:
    of_mounts = [warning for receipt in recorded.receipts for warning in receipt.warnings]
    shared = [*warnings, *of_mounts, *recorded.warnings]
    return [
        Run(
            request_id=exchange.request_id,
            conversation=conversation,
            text=chat.escape_surrogates(each.text),
            token_ids=each.token_ids,
            finish_reason=each.finish_reason,
            states=[state for state in states if state.tier != MEMORY_TIER],
            receipts=recorded.receipts,
            warnings=list(dict.fromkeys([*each.warnings, *_omitted_warnings(exchange), *shared])),
            resumed=exchange.resumed.method if exchange.resumed else None,
            resume_receipt=exchange.resumed,
            logits=each.logits,
        )
        for exchange, each, conversation, states in zip(
            exchanges, done, recorded.conversations, recorded.states, strict=True
        )
    ]
