"""Studies: run prompt variants through a model and its adapter, and store their analyses."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Any

from manifold import limits, validation
from manifold.backend import LocalBackend
from manifold.engines.protocol import Prompt
from manifold.engines.torch import TorchEngine
from manifold.errors import Conflict, InvalidInput, TooLarge
from manifold.ingest import sources
from manifold.lab.geometry import projections
from manifold.lab.geometry.layer_divergence import divergence
from manifold.lab.geometry.logit_lens import lens
from manifold.lab.geometry.records import (
    Divergence,
    ModelRun,
    ProjectionMethod,
    Study,
    StudyArm,
    StudyList,
    StudyProtocol,
    StudyRuns,
    StudySummary,
    Trajectories,
)
from manifold.lab.geometry.selection import store_on
from manifold.lab.geometry.trajectory import trajectories
from manifold.operations import operation
from manifold.schemas import names
from manifold.schemas.base import validated
from manifold.schemas.runs import Run
from manifold.schemas.states import short_label
from manifold.storage.catalog.artifacts import Artifact
from manifold.store import BaseStore, Store

_File = str | os.PathLike[str]

_TRACE_LAYERS = 8


def run(
    store: BaseStore,
    prompts: _File | Iterable[_File],
    model: _File,
    adapter: _File | None = None,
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
    """Run prompt variants through a model with and without its adapter, and store the study.

    Each model gets a layer divergence, a logit lens and trajectories. The models are loaded one at
    a time, and their States stay in the store.

    Each run adds new States, so after a second run give `divergence` the `stems` that you mean. A
    study keeps its own copy of the prompts and replies, so erasing one of its States removes it.

    Args:
        store: A local or a remote store. The models run here, and the analyses where it is.
        prompts: A file for each stem, with a variant on each line. There may be 100 in all.
        model: A hub id or a folder.
        adapter: A PEFT adapter of that model.
        off: Bands of layers, such as `[range(9, 12)]`. Each adds an arm in which the adapter is
            turned off in those layers.
        name: A name for the study.
        template: Text around each variant, which takes the place of its `{}`.
        chat: Send each prompt as a user's message.
        max_tokens: The longest reply. 0 generates nothing, so there are no trajectories.
        temperature: The sampling temperature.
        top_p: The probability mass that sampling keeps.
        seed: Seeds every reply and every analysis.
        trace_layers: The layers whose traces are kept. The default is eight, evenly spaced.
        method: How trajectories are projected: `pca` or `umap`.
        device: Where the models run, as for `TorchEngine`.
        dtype: The models' dtype, as for `TorchEngine`.
        progress: Called with the number of models done, and their total.

    Returns:
        The study, with an arm for the base, for the adapter and for each band.

    Raises:
        Conflict: Another study has that name.
        InvalidInput: A file has under two variants or repeats one, the template lacks its `{}`, or
            `off` is unclear or has no adapter.
        TooLarge: There are over 100 variants.
        Unavailable: The `torch` or `plot` extra is not installed.
    """
    if name is not None:  # Now, and not after the models have run.
        key = names.name_key(names.valid_name(name))
        for other in ls(store):
            if names.name_key(other.name or "") == key:
                problem = f"The study {short_label(other.id, other.name)} has that name."
                raise Conflict(f"{problem} Choose another, or remove it.", [other.id])
    files = [prompts] if isinstance(prompts, str | os.PathLike) else prompts
    protocol = validated(
        StudyProtocol,
        stems=[_read_variants(file) for file in files],
        template=template,
        chat=chat,
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        trace_layers=trace_layers,
        method=method,
    )
    _check_protocol(protocol)
    options_by_arm = dict(_engine_options(adapter, off))
    runs: list[ModelRun] = []
    # The base goes last, so that a bad adapter or band is refused before most of the work.
    for label in reversed(options_by_arm):
        if progress:
            progress(len(runs), len(options_by_arm))
        options: dict[str, Any] = options_by_arm[label] | {"device": device, "dtype": dtype}
        runs.insert(0, _run_model(store, TorchEngine(model, **options), protocol, label))
    return store.backend.call(add_study, StudyRuns(name=name, protocol=protocol, runs=runs))


@operation("POST", "/v1/studies", "lab", json=True, queue="analyses")
def add_study(local: LocalBackend, given: StudyRuns) -> Study:
    """Analyse the States that a client's models have stored, and keep the study."""
    storage, protocol, runs = local.storage, given.protocol, given.runs
    name, by_label = storage.artifacts.valid_name("study", given.name), {r.label: r for r in runs}
    _check_protocol(protocol)
    needed = {"base"} if len(runs) < 2 else {"base", "adapter"}
    if needed - by_label.keys() or {len(each.stems) for each in runs} != {len(protocol.stems)}:
        raise InvalidInput("Give a run of `base`, and of any `adapter`, each with every stem.")
    arms = [_analyse_arm(store_on(local), protocol, by_label, label) for label in by_label]
    study = Study(
        id=uuid.uuid4().hex,
        name=name,
        made_at=datetime.now(UTC),
        models=[arm.model for arm in arms],
        protocol=protocol,
        arms=arms,
    )
    summary = study.model_dump_json(include=set(StudySummary.model_fields))
    content = study.model_dump_json(exclude_computed_fields=True).encode()
    with storage.write():
        storage.artifacts.put("study", study.id, name, summary, content)
    return study


def ls(store: BaseStore) -> list[StudySummary]:
    """List the store's studies.

    Args:
        store: A local or a remote store.

    Returns:
        A summary of each, oldest first.
    """
    return store.backend.call(list_studies).studies


def get(store: BaseStore, ref: str) -> Study:
    """Read a stored study.

    Args:
        store: A local or a remote store.
        ref: The study's name, or 8 or more digits of its id.

    Returns:
        The study, with all its results.

    Raises:
        Conflict: Several ids begin with `ref`.
        NotFound: There is no such study.
    """
    return store.backend.call(get_study, validation.label(ref, "A study"))


def remove(store: BaseStore, ref: str) -> StudySummary:
    """Remove a study. Its States and turns stay in the store.

    Args:
        store: A local or a remote store.
        ref: The study's name, or 8 or more digits of its id.

    Returns:
        A summary of the study that was removed.

    Raises:
        Conflict: Several ids begin with `ref`.
        NotFound: There is no such study.
    """
    return store.backend.call(remove_study, validation.label(ref, "A study"))


@operation("GET", "/v1/studies", "lab")
def list_studies(local: LocalBackend) -> StudyList:
    """List the geometry studies, oldest first."""
    return StudyList(studies=list(map(_summary, local.storage.artifacts.all("study"))))


@operation("GET", "/v1/studies/{ref}", "lab")
def get_study(local: LocalBackend, ref: str) -> Study:
    """Get a study. `ref` is a name, or the start of an id."""
    artifacts = local.storage.artifacts
    return Study.model_validate_json(artifacts.content(artifacts.find("study", ref)))


@operation("DELETE", "/v1/studies/{ref}", "lab")
def remove_study(local: LocalBackend, ref: str) -> StudySummary:
    """Remove a study. Its States stay."""
    artifacts = local.storage.artifacts
    with local.storage.write():
        artifacts.remove(artifact := artifacts.find("study", ref))
    return _summary(artifact)


def _summary(artifact: Artifact) -> StudySummary:
    return StudySummary.model_validate_json(artifact.record)


def _read_variants(file: _File) -> list[str]:
    variants = sources.read_prompts(file)
    if len(set(variants)) < max(2, len(variants)):
        raise InvalidInput(
            f"{os.fspath(file)} has {validation.counted(len(variants), 'line')}, of which "
            f"{len(set(variants))} differ. Write two or more variants, each once."
        )
    return variants


def _check_protocol(protocol: StudyProtocol) -> None:
    if protocol.template.count("{}") != 1:
        raise InvalidInput(
            f"The template {validation.quoted(protocol.template)} needs one {{}}, for the variant."
        )
    if (count := sum(map(len, protocol.stems))) > limits.CURVES:
        raise TooLarge(f"That is {count:,} variants. Give {limits.CURVES} or fewer.")
    if protocol.max_tokens:
        projections.require_extra(protocol.method)


def _engine_options(
    adapter: _File | None, off: Iterable[Iterable[int]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each arm's label, and the options with which its engine is loaded."""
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


def _run_model(
    store: BaseStore, engine: TorchEngine, protocol: StudyProtocol, label: str
) -> ModelRun:
    """Capture the prompts, generate the replies and apply the lens: all that needs the model."""
    blocks = engine.describe().blocks
    assert blocks is not None
    layers = _trace_layers(protocol, blocks)
    prompts = [_prompt(protocol, variant) for stem in protocol.stems for variant in stem]
    captures = iter(store.capture(engine, prompts, range(-1, blocks)))
    stems = [
        [s.id for r in islice(captures, len(stem)) for s in r.states] for stem in protocol.stems
    ]
    replies = [
        _generate(store, engine, p, protocol, layers) for p in prompts if protocol.max_tokens
    ]
    return ModelRun(
        label=label,
        stems=stems,
        replies=[reply.text for reply in replies],
        traces=[state.id for reply in replies for state in reply.states],
        lens=lens(store, engine, chain(*stems)),
        versions=engine.versions(),
    )


def _analyse_arm(
    store: Store, protocol: StudyProtocol, runs: dict[str, ModelRun], label: str
) -> StudyArm:
    own = runs[label]

    def against(other: str) -> Divergence:
        sides = [runs[each] for each in dict.fromkeys((label, other))]
        stems = [list(chain(*parts)) for parts in zip(*(s.stems for s in sides), strict=True)]
        return divergence(store, *(s.lens.model for s in sides), stems=stems, seed=protocol.seed)

    def curves(layer: int) -> Trajectories:
        result = trajectories(
            store, traces, layer=layer, method=protocol.method, seed=protocol.seed
        )
        if len(set(own.replies)) < len(own.replies):
            result.warnings.append(
                "Some variants got the same reply, which alone can make a basin."
            )
        return result

    traces = store.select(own.traces)
    return StudyArm(
        label=label,
        model=own.lens.model,
        versions=own.versions,
        replies=own.replies,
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


def _generate(
    store: BaseStore,
    engine: TorchEngine,
    prompt: Prompt,
    protocol: StudyProtocol,
    layers: list[int],
) -> Run:
    sampling = protocol.model_dump(include={"max_tokens", "temperature", "top_p", "seed"})
    return store.generate(engine, prompt, layers=layers, policy="all", **sampling)
