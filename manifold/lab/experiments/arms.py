"""Make the States that each arm mounts: the source, shaped to its setting, and its controls.

A control is like its source in all but meaning. The design's seed and the item's unit fix it.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from manifold.engines.protocol import Engine, capabilities_of
from manifold.errors import InvalidInput, NotFound
from manifold.lab.experiments.design_file import normalize_text
from manifold.lab.experiments.records import (
    Arm,
    ArmSources,
    Design,
    ExperimentItem,
    RowChoice,
    Setting,
)
from manifold.lab.experiments.trials import as_prompt, make_mount
from manifold.runs import mounting
from manifold.schemas import hashing, tensors
from manifold.schemas.literals import CONTROL_SESSION, CapturePolicy
from manifold.schemas.states import State
from manifold.schemas.tensors import Array
from manifold.store import BaseStore

_CUE_WINDOW = 6
"""A token of the prompt vouches for its own row and those after it, this many in all."""


class _Origin(NamedTuple):
    """Where a State comes from: a text to capture, or a stored State's ref."""

    text: str | None
    ref: str | None


class ArmBuilder:
    """Captures or looks up a design's sources, and makes every arm's States from them."""

    def __init__(self, store: BaseStore, engine: Engine, design: Design) -> None:
        self._store = store
        self._engine = engine
        self._design = design
        self._card = engine.describe()
        self._layers = sorted({setting.layer for setting in design.settings})
        self._origins = [_origins(design, number) for number in range(len(design.items))]
        self._states: dict[tuple[_Origin, int], State] = {}
        self._norms: dict[tuple[str, int], float] = {}
        self.notes: list[str] = []
        """Sentences for the plan's `limits`."""

    def stored_ids(self) -> list[str]:
        """Return the ids that the file's refs mean now. A name may have moved since a past run."""
        origins = self._all_origins()
        return [self._state_at(o, layer).id for o in origins if o.ref for layer in self._layers]

    def units(self) -> list[str]:
        """Return, for each item, the id of the first item that has the same source."""
        first_ids: dict[str, str] = {}
        units = []
        for item, origins in zip(self._design.items, self._origins, strict=True):
            own = origins["source"]
            content = (
                normalize_text(own.text) if own.text else self._state_at(own, self._layers[0]).hash
            )
            units.append(first_ids.setdefault(content, item.id))
        return units

    def build(self) -> list[list[ArmSources]]:
        """Store all the States to mount, and return them by item and then by setting."""
        self._capture()
        each = zip(self._design.items, self._origins, self.units(), strict=True)
        return [
            [self._build_sources(item, origins, unit, setting) for setting in self._design.settings]
            for item, origins, unit in each
        ]

    def _all_origins(self) -> list[_Origin]:
        return list(dict.fromkeys(origin for each in self._origins for origin in each.values()))

    def _state_at(self, origin: _Origin, layer: int) -> State:
        """Return what was captured at a layer, or a stored State's twin at that layer."""
        if (origin, layer) not in self._states:
            state = self._store.get(str(origin.ref))
            try:
                state = self._store.get(f"{state.id}@{layer}")
            except NotFound:
                note = f"A stored State with no twin at layer {layer} is written there as it is."
                self.notes += [] if note in self.notes else [note]
            self._states[origin, layer] = state
        return self._states[origin, layer]

    def _capture(self) -> None:
        """Capture the source texts, and the prompts whose norms a relative alpha needs."""
        design, capture = self._design, self._store.capture
        origins = [origin for origin in self._all_origins() if origin.text]
        are_last = all(_policy(setting, is_captured=True) == "last" for setting in design.settings)
        prompts = [as_prompt(design, str(origin.text)) for origin in origins]
        runs = capture(self._engine, prompts, self._layers, "last" if are_last else "all")
        for origin, run in zip(origins, runs, strict=True):
            self._states |= {
                (origin, s.layer): s for s in self._require_layers(run.states, run.warnings)
            }
        if any(setting.relative for setting in design.settings):
            texts = list(dict.fromkeys(item.prompt for item in design.items))
            runs = capture(
                self._engine, [as_prompt(design, t) for t in texts], self._layers, "last"
            )
            for text, run in zip(texts, runs, strict=True):
                for state in self._require_layers(run.states, run.warnings):
                    self._norms[text, state.layer] = _median_norm(state)

    def _require_layers(self, states: list[State], warnings: Iterable[str]) -> list[State]:
        if missing := set(self._layers) - {state.layer for state in states}:
            raise NotFound(
                f"The engine left no State at layer {min(missing)}. {' '.join(warnings)}"
            )
        return states

    def _build_sources(
        self, item: ExperimentItem, origins: dict[Arm, _Origin], unit: str, setting: Setting
    ) -> ArmSources:
        """Make one item's States. Items that share a source get the same controls, to be fair."""
        design, store = self._design, self._store
        states = {arm: [self._shape(origin, item, setting)] for arm, origin in origins.items()}
        (source,) = states["source"]
        if "random" in design.arms:
            draws = range(design.random_seeds)
            states["random"] = [random_control(store, source, design.seed, unit, d) for d in draws]
        if "shuffled" in design.arms:
            states["shuffled"] = [shuffled_control(store, source, design.seed, unit)]
        alphas = {arm: self._alpha(item, setting, own[0]) for arm, own in states.items()}
        for arm in origins:  # A mount that would fail in every run is refused before freezing.
            mount = make_mount(setting, states[arm][0].id, alphas[arm])
            mounting.prepare(store, self._card, mount).require_reached(design.max_tokens)
        ids = {arm: [state.id for state in own] for arm, own in states.items()}
        return ArmSources(states=ids, alphas=alphas, rows=source.rows)

    def _shape(self, origin: _Origin, item: ExperimentItem, setting: Setting) -> State:
        """Reduce or slice an origin's State to the rows that the setting mounts."""
        state = self._state_at(origin, setting.layer)
        policy = _policy(setting, is_captured=origin.text is not None)
        if state.rows == 1 and policy not in (None, state.policy) and origin.ref:
            raise InvalidInput(
                f"{state} has the policy {state.policy}, and cannot give {policy}. Leave `policy` "
                "out, or use a trace."
            )
        if state.rows == 1:
            return state
        if policy not in (None, "all"):
            return self._store.derive.reduce(state, policy, skip_sinks=setting.skip_sinks)
        if setting.choose:
            tokenizer = capabilities_of(self._engine).tokenizer
            cue = tokenizer.tokenize(item.prompt) if tokenizer else []
            return subsample_rows(self._store, state, setting.keep, setting.choose, cue)
        if setting.takes_a_trace:
            return state
        count = max(1, len(setting.positions)) if isinstance(setting.positions, list) else 1
        return self._store.derive.slice(state, range(-count, 0))

    def _alpha(self, item: ExperimentItem, setting: Setting, state: State) -> float:
        alpha = setting.alpha or 0.0
        if not setting.relative:
            return alpha
        if not (norm := _median_norm(state)):
            raise InvalidInput(f"{state} is zero, so no alpha gives it a norm. Use another State.")
        return alpha * self._norms[item.prompt, setting.layer] / norm


def random_control(store: BaseStore, source: State, seed: int, unit: str, draw: int) -> State:
    """Store a State with a Gaussian direction for each of the source's rows, at that row's norm."""
    noise = _rng(seed, unit, draw).normal(size=(source.rows, source.width))
    noise *= (tensors.row_norms(source.tensor) / tensors.row_norms(noise))[:, None]
    return _add_derived(store, source, noise.astype(np.float32), f"random {seed} {draw}")


def shuffled_control(store: BaseStore, source: State, seed: int, unit: str) -> State:
    """Store a trace with its rows in another order, or a single row with its dimensions so."""
    rng = _rng(seed, unit, -1)
    count = source.rows if source.rows > 1 else source.width
    order = rng.permutation(count)
    while count > 1 and (order == np.arange(count)).all():
        order = rng.permutation(count)
    if source.rows > 1:
        return store.derive.slice(source, order.tolist())
    return _add_derived(store, source, source.tensor[:, order], f"shuffled {seed}")


def subsample_rows(
    store: BaseStore, trace: State, keep: float, choose: RowChoice, cue: list[int]
) -> State:
    """Store a trace of at most the share `keep` of a trace's rows, in order, and at least two.

    The first row always stays, and counts. It is the attention sink, without which the model
    attends to nothing sensibly. No way of choosing knows the target; `cued` knows the prompt's
    tokens, which are `cue`.
    """
    count = max(2, int(keep * trace.rows)) - 1
    rest = trace.tensor[1:].astype(np.float64)
    if choose == "pool":
        pooled = [part.mean(axis=0) for part in np.array_split(rest, count)]
        tensor = np.stack([trace.tensor[0].astype(np.float64), *pooled]).astype(np.float32)
        return _add_derived(store, trace, tensor, "pooled")
    if choose == "even":
        chosen = np.linspace(len(rest) - 1, 0, count, endpoint=False).round().astype(int)
    else:
        chosen = np.argsort(_row_scores(trace, rest, choose, cue), kind="stable")[-count:]
    return store.derive.slice(trace, [0, *(1 + np.unique(chosen)).tolist()])


def _row_scores(trace: State, rest: Array, choose: RowChoice, cue: list[int]) -> Array:
    """Score each row after the first. The highest are kept."""
    if choose == "last":
        return np.arange(len(rest))
    if choose == "outlying":
        return np.asarray(np.linalg.norm(rest - rest.mean(axis=0), axis=1))
    if trace.token_ids is None:
        raise InvalidInput(f"{trace} has no token ids, which `{choose}` needs. Choose otherwise.")
    rarity = np.log1p(trace.token_ids)  # A BPE vocabulary lists its commonest tokens first.
    if choose == "rare":
        return np.asarray(rarity[1:])
    cues = np.where(np.isin(trace.token_ids, cue), rarity**2, 0)
    return np.convolve(cues, np.ones(_CUE_WINDOW))[1 : trace.rows]


def _add_derived(store: BaseStore, source: State, tensor: Array, how: str) -> State:
    origin = f"{how} of {source.id}"
    return store.add(
        tensor, source.model, source.layer, parents=source, origin=origin, session=CONTROL_SESSION
    )


def _rng(seed: int, unit: str, draw: int) -> np.random.Generator:
    return np.random.default_rng([seed, hashing.checksum(unit.encode()), draw + 1])


def _policy(setting: Setting, *, is_captured: bool) -> CapturePolicy | None:
    """Return the policy that a source must have, or None to take a stored State as it is."""
    if setting.policy or not is_captured:
        return setting.policy
    return "all" if setting.takes_a_trace else "last"


def _median_norm(state: State) -> float:
    return float(np.median(tensors.row_norms(state.tensor)))


def _origins(design: Design, number: int) -> dict[Arm, _Origin]:
    item = design.items[number]
    origins: dict[Arm, _Origin] = {"source": _Origin(item.source, item.state)}
    if "unrelated" in design.arms:
        origins["unrelated"] = _unrelated_origin(design.items, number)
    return origins


def _unrelated_origin(items: list[ExperimentItem], number: int) -> _Origin:
    """Take the item's own choice, or else the next item of its group that lacks its answer."""
    item = items[number]
    if item.unrelated or item.unrelated_state:
        return _Origin(None if item.unrelated_state else item.unrelated, item.unrelated_state)
    answer = (item.target or "").strip().casefold()
    for step in range(1, len(items)):
        other = items[(number + step) % len(items)]
        content = f"{other.source or ''} {other.text or ''} {other.target or ''}".casefold()
        is_other = (other.source, other.state) != (item.source, item.state)
        if other.group == item.group and is_other and not (answer and answer in content):
            return _Origin(other.source, other.state)
    raise InvalidInput(
        f"Item {item.id} has no other in its group to lend an unrelated State. Give it `unrelated` "
        "text or an `unrelated_state`, or take that arm out of `arms`."
    )
