"""One call from prompt variants, a model and its adapter to divergence, lens and trajectories."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Any, NamedTuple

from manifold import limits, validation
from manifold.engines.protocol import Prompt
from manifold.engines.torch import TorchEngine
from manifold.errors import InvalidInput, TooLarge
from manifold.ingest import sources
from manifold.lab.geometry import projections
from manifold.lab.geometry.layer_divergence import divergence
from manifold.lab.geometry.logit_lens import lens
from manifold.lab.geometry.records import (
    Divergence,
    Lens,
    ProjectionMethod,
    Study,
    StudyArm,
    StudyProtocol,
    StudySummary,
    Trajectories,
)
from manifold.lab.geometry.trajectory import trajectories
from manifold.lab.local import storage_of
from manifold.schemas.base import validated
from manifold.schemas.exchanges import Run
from manifold.schemas.states import State
from manifold.storage.catalog.artifacts import Artifact
from manifold.store import Store

File = str | os.PathLike[str]

_TRACE_LAYERS = 8


class _Measured(NamedTuple):
    stems: list[list[State]]
    replies: list[Run]
    lens: Lens
    versions: dict[str, str]


def run(
    store: Store,
    prompts: File | Iterable[File],
    model: File,
    adapter: File | None = None,
    *,
    off: Iterable[Iterable[int]] = (),
    name: str | None = None,
    template: str = "{}",
    chat: bool = False,
    max_tokens: int = 80,
    temperature: float = 0.4,
    top_p: float = 0.9,
    seed: int = 0,
    trace_layers: Iterable[int] | None = None,
    method: ProjectionMethod = "pca",
    device: str | None = None,
    dtype: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Study:
    """Put prompt variants through a model, with and without its adapter, and keep the study.

    Each file of `prompts` is a stem, with a variant on each line. Each band of layers in `off`
    adds a run in which the adapter is turned off there. The models are loaded one at a time.
    """
    storage = storage_of(store)
    name = storage.artifacts.valid_name("study", name)
    files = [prompts] if isinstance(prompts, str | os.PathLike) else prompts
    protocol = validated(
        StudyProtocol,
        stems=[_variants(file) for file in files],
        template=template,
        chat=chat,
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        trace_layers=trace_layers,
        method=method,
    )
    _require_feasible(protocol)
    setups = dict(_setups(adapter, off))
    measured: dict[str, _Measured] = {}
    # The base goes last, so that a bad adapter or band is refused before most of the work.
    for label in reversed(setups):
        if progress:
            progress(len(measured), len(setups))
        options: dict[str, Any] = setups[label] | {"device": device, "dtype": dtype}
        measured[label] = _measure(store, TorchEngine(model, **options), protocol)
    arms = [_arm(store, protocol, measured, label) for label in setups]
    made = Study(
        id=uuid.uuid4().hex,
        name=name,
        made_at=datetime.now(UTC),
        models=[arm.model for arm in arms],
        protocol=protocol,
        arms=arms,
    )
    summary = made.model_dump_json(include=set(StudySummary.model_fields))
    with storage.write():
        storage.artifacts.put("study", made.id, name, summary, made.model_dump_json().encode())
    return made


def ls(store: Store) -> list[StudySummary]:
    """Every study of the store, oldest first."""
    return list(map(_summary, storage_of(store).artifacts.all("study")))


def get(store: Store, ref: str) -> Study:
    """`ref` is a study's name, or the start of its id."""
    kept = storage_of(store).artifacts
    return Study.model_validate_json(kept.content(kept.find("study", ref)))


def remove(store: Store, ref: str) -> StudySummary:
    """Remove a study. Its States and turns stay."""
    storage = storage_of(store)
    with storage.write():
        storage.artifacts.remove(found := storage.artifacts.find("study", ref))
    return _summary(found)


def _summary(artifact: Artifact) -> StudySummary:
    return StudySummary.model_validate_json(artifact.record)


def _variants(file: File) -> list[str]:
    variants = sources.read_prompts(file)
    if len(set(variants)) < max(2, len(variants)):
        raise InvalidInput(
            f"{os.fspath(file)} has {validation.counted(len(variants), 'line')}, of which "
            f"{len(set(variants))} differ. Write two or more variants, each once."
        )
    return variants


def _require_feasible(protocol: StudyProtocol) -> None:
    if protocol.template.count("{}") != 1:
        raise InvalidInput(
            f"The template {validation.quoted(protocol.template)} needs one {{}}, for the variant."
        )
    if (count := sum(map(len, protocol.stems))) > limits.CURVES:
        raise TooLarge(f"That is {count:,} variants. Give {limits.CURVES} or fewer.")
    if protocol.max_tokens:
        projections.require(protocol.method)


def _setups(
    adapter: File | None, off: Iterable[Iterable[int]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "base", {}
    if adapter is not None:
        yield "adapter", {"adapter": adapter}
    for band in off:
        if adapter is None or not isinstance(band, Iterable):
            raise InvalidInput("`off` needs an adapter, and is a list of bands: [range(9, 12)].")
        layers = [validation.layer_number(layer) for layer in band]
        if isinstance(band, tuple) and len(layers) == 2 and abs(layers[1] - layers[0]) > 1:
            raise InvalidInput(
                f"In `off`, {band} could be two layers or a band's ends. Give "
                f"range({min(layers)}, {max(layers) + 1}) for the band, or {layers} for the two."
            )
        yield (
            f"adapter off in {validation.format_ranges(layers)}",
            {"adapter": adapter, "adapter_off": layers},
        )


def _measure(store: Store, engine: TorchEngine, protocol: StudyProtocol) -> _Measured:
    """All that needs the model in memory."""
    blocks = engine.describe().blocks
    assert blocks is not None
    layers = _trace_layers(protocol, blocks)
    prompts = [_prompt(protocol, variant) for stem in protocol.stems for variant in stem]
    reads = iter(store.capture(engine, prompts, range(-1, blocks)))
    stems = [[s for r in islice(reads, len(stem)) for s in r.states] for stem in protocol.stems]
    replies = [_reply(store, engine, p, protocol, layers) for p in prompts if protocol.max_tokens]
    return _Measured(stems, replies, lens(store, engine, chain(*stems)), engine.versions())


def _arm(
    store: Store, protocol: StudyProtocol, measured: dict[str, _Measured], label: str
) -> StudyArm:
    own = measured[label]

    def against(other: str) -> Divergence:
        sides = [measured[each] for each in dict.fromkeys((label, other))]
        stems = [list(chain(*parts)) for parts in zip(*(s.stems for s in sides), strict=True)]
        return divergence(store, *(s.lens.model for s in sides), stems=stems, seed=protocol.seed)

    def curves(layer: int) -> Trajectories:
        found = trajectories(store, traces, layer=layer, method=protocol.method, seed=protocol.seed)
        if len({reply.text for reply in own.replies}) < len(own.replies):
            found.warnings.append("Some variants got the same reply, which alone can make a basin.")
        return found

    traces = [state for reply in own.replies for state in reply.states]
    return StudyArm(
        label=label,
        model=own.lens.model,
        versions=own.versions,
        replies=[reply.text for reply in own.replies],
        divergence=against("base"),
        against_adapter=None if label in ("base", "adapter") else against("adapter"),
        lens=own.lens,
        trajectories=list(map(curves, sorted({trace.layer for trace in traces}))),
    )


def _trace_layers(protocol: StudyProtocol, blocks: int) -> list[int]:
    evenly = [max(0, blocks * (n + 1) // _TRACE_LAYERS - 1) for n in range(_TRACE_LAYERS)]
    asked = protocol.trace_layers or evenly
    return sorted({validation.whole_number(n, "A trace's layer", -1, blocks - 1) for n in asked})


def _prompt(protocol: StudyProtocol, variant: str) -> Prompt:
    text = protocol.template.replace("{}", variant)
    return [{"role": "user", "content": text}] if protocol.chat else text


def _reply(
    store: Store, engine: TorchEngine, prompt: Prompt, protocol: StudyProtocol, layers: list[int]
) -> Run:
    sampling = protocol.model_dump(include={"max_tokens", "temperature", "top_p", "seed"})
    return store.generate(engine, prompt, layers=layers, policy="all", **sampling)
