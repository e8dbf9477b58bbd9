"""Capture and generation: prepare, run the engine, record, and only then judge."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from manifold.codecs import chat
from manifold.engines.protocol import Completion, Engine, Job, ModelCard, Prompt, Sampling
from manifold.ingest.sources import Source
from manifold.runs import adapting, mounting
from manifold.runs.ledger import Ledger, free_name, name_of_model
from manifold.runs.options import GenerateOptions, Layers, Options
from manifold.schemas import checks, names
from manifold.schemas.errors import InvalidInput, NotFound
from manifold.schemas.exchanges import REASONER, Exchange, Message, Recording, Run
from manifold.schemas.mounts import MountReport, Mounts, require_verified, sorted_out
from manifold.schemas.records import validated
from manifold.schemas.states import Ref
from manifold.schemas.words import CapturePolicy

_PROMPTS_PER_COMMIT = 64


def generate(
    ledger: Ledger,
    engine: Engine,
    prompt: Prompt,
    mounts: Mounts,
    conversation: str | None,
    parent: Ref | None,
    name: str | None,
    given: GenerateOptions,
) -> Run:
    options = validated(Options, **given)
    about: dict[str, Any] = {"name": None if name is None else free_name(ledger, name)}
    if conversation is not None:
        about["conversation"] = checks.label(conversation, "A conversation")
        if isinstance(prompt, str):
            prompt, about["continues"] = _continuing(ledger, conversation, prompt)
    about |= {"messages": _messages(prompt), "sampling": options.settings()}

    states, adapters = sorted_out(mounts)
    card, shifts = adapting.prepare(ledger, _card(engine), adapters)
    if parent is not None:
        mounting.require_same_model(ledger, card, older := ledger.get(parent))
        about["parent"] = older.id
    prepared = [mounting.prepare(ledger, card, mount) for mount in states]
    for each in prepared:
        each.require_reached(options.max_tokens)
    if not shifts:
        _introduce(ledger, card)
    writes = [each.write for each in prepared]
    (done,) = engine.run(
        Job([prompt], options.sampling(), options.capture(), writes, options.logits, shifts)
    )
    if shifts:  # An engine may refuse adapters, and then the model that they make never ran.
        _introduce(ledger, card)

    requests = [done.request_id] if done.request_id else []
    reports = adapting.reports(card, shifts, writes, done) + [
        each.report(requests, done.sampled, count, done.warnings)
        for each, count in zip(prepared, done.counts, strict=True)
    ]
    if done.failure is not None:
        ledger._record(Recording(mounts=reports), [])
        raise done.failure
    about |= {"reply": chat.storable(done.text), "finish_reason": done.finish_reason}
    exchange = _exchange(card, done, **about)
    (run,) = _record(ledger, card, [exchange], [done], reports)
    require_verified(run.receipts)
    return run


def capture(
    ledger: Ledger,
    engine: Engine,
    prompts: str | Iterable[Prompt],
    layers: Layers,
    policy: CapturePolicy,
    given_names: str | Iterable[str | None] | None,
    progress: Callable[[int, int], None] | None,
) -> list[Run]:
    options = validated(Options, layers=layers, policy=policy, span="prompt")
    listed: list[Prompt] = [prompts] if isinstance(prompts, str) else list(prompts)
    about = [
        {"messages": _messages(prompt), "name": name}
        for prompt, name in zip(listed, _names(ledger, given_names, len(listed)), strict=True)
    ]
    card = _card(engine)
    _introduce(ledger, card)
    job = Job([], Sampling(max_tokens=0), options.capture())
    runs: list[Run] = []
    for start in range(0, len(listed), _PROMPTS_PER_COMMIT):
        done = engine.run(replace(job, prompts=listed[start : start + _PROMPTS_PER_COMMIT]))
        exchanges = [
            _exchange(card, each, reply=None, **about[number])
            for number, each in enumerate(done, start)
        ]
        runs += _record(ledger, card, exchanges, done, [])
        if progress:
            progress(len(runs), len(listed))
    return runs


def _card(engine: Engine) -> ModelCard:
    is_engine = hasattr(engine, "describe") and hasattr(engine, "run")
    if not is_engine or isinstance(engine, type):
        raise InvalidInput(
            f"{checks.quoted(engine)} is not an engine. Pass manifold.TorchEngine(model) or "
            "manifold.VllmEngine(url, captures), and then the prompt."
        )
    return engine.describe()


def _continuing(ledger: Ledger, conversation: str, text: str) -> tuple[Prompt, int]:
    """The stored turns with the new one after them, and how many were stored."""
    try:
        turns = ledger.turns(conversation)
    except NotFound:
        turns = []
    history = [{"role": t.speaker, "content": t.text} for t in turns if t.speaker != REASONER]
    return [*history, {"role": "user", "content": text}], len(turns)


def _messages(prompt: Prompt) -> list[Message]:
    if isinstance(prompt, str):
        return [validated(Message, speaker="user", text=prompt)]
    return chat.messages(prompt)


def _names(
    ledger: Ledger, given: str | Iterable[str | None] | None, count: int
) -> list[str | None]:
    if given is None:
        return [None] * count
    listed = [given] if isinstance(given, str) else list(given)
    keys = [names.name_key(names.valid_name(name)) for name in listed if name is not None]
    if len(listed) != count or len(set(keys)) < len(keys):
        raise InvalidInput(
            f"There are {checks.counted(count, 'prompt')} and {len(set(keys))} different names. "
            "Give each prompt a name of its own."
        )
    return [name and free_name(ledger, name) for name in listed]


def _introduce(ledger: Ledger, card: ModelCard) -> None:
    """A model that the store would refuse is refused now, not after the work is done."""
    if card.width is None:
        name_of_model(ledger, card.model)
    else:
        ledger.declare_model(card.model, card.width, card.blocks, card.architecture)


def _exchange(card: ModelCard, done: Completion, **about: Any) -> Exchange:
    return validated(
        Exchange,
        model=card.model,
        request_id=done.request_id,
        tokenizer=card.tokenizer,
        prompt_token_ids=done.prompt_token_ids,
        token_ids=done.token_ids,
        **about,
    )


def _record(
    ledger: Ledger,
    card: ModelCard,
    exchanges: list[Exchange],
    done: Sequence[Completion],
    reports: list[MountReport],
) -> list[Run]:
    deposits = [Source(each.deposit_name, "deposit", each.deposit) for each in done if each.deposit]
    as_model = card.model if card.is_unnamed_adapter else None
    recording = Recording(exchanges=exchanges, mounts=reports, as_model=as_model)
    recorded = ledger._record(recording, deposits)
    of_mounts = [warning for report in reports for warning in report.warnings]
    return [
        Run(
            request_id=exchange.request_id,
            conversation=conversation,
            text=exchange.reply or "",
            token_ids=each.token_ids,
            finish_reason=each.finish_reason,
            states=states,
            receipts=recorded.receipts,
            warnings=list(dict.fromkeys([*each.warnings, *of_mounts, *recorded.warnings])),
            logits=each.logits,
        )
        for exchange, each, conversation, states in zip(
            exchanges, done, recorded.conversations, recorded.states, strict=True
        )
    ]
