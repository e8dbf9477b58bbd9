"""The States that each arm mounts: captured or found, shaped to the setting, and their controls."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from manifold.engines.local import TorchEngine
from manifold.engines.protocol import Engine
from manifold.lab.experiments import controls, rows
from manifold.lab.experiments.files import plainly
from manifold.lab.experiments.running import as_prompt, mount_of
from manifold.runs import mounting
from manifold.schemas import tensors
from manifold.schemas.errors import InvalidInput, NotFound
from manifold.schemas.experiments import Arm, Design, Item, Setting, Sources
from manifold.schemas.states import State
from manifold.schemas.words import CapturePolicy
from manifold.store import Store


class Origin(NamedTuple):
    """A text to capture, or a stored State's ref."""

    text: str | None
    ref: str | None


class Materials:
    def __init__(self, store: Store, engine: Engine, design: Design) -> None:
        self._store = store
        self._engine = engine
        self._design = design
        self._card = engine.describe()
        self._layers = sorted({setting.layer for setting in design.settings})
        self._origins = [_origins(design, number) for number in range(len(design.items))]
        self._states: dict[tuple[Origin, int], State] = {}
        self._norms: dict[tuple[str, int], float] = {}
        self.notes: list[str] = []

    def stored(self) -> list[str]:
        """The ids that the file's refs mean now. A name may have moved since an earlier run."""
        origins = self._all_origins()
        return [self._found(o, layer).id for o in origins if o.ref for layer in self._layers]

    def units(self) -> list[str]:
        """For each item, the id of the first one with the same source."""
        firsts: dict[str, str] = {}
        units = []
        for item, origins in zip(self._design.items, self._origins, strict=True):
            own = origins["source"]
            content = plainly(own.text) if own.text else self._found(own, self._layers[0]).hash
            units.append(firsts.setdefault(content, item.id))
        return units

    def make(self) -> list[list[Sources]]:
        self._capture()
        each = zip(self._design.items, self._origins, self.units(), strict=True)
        return [
            [self._sources(item, origins, unit, setting) for setting in self._design.settings]
            for item, origins, unit in each
        ]

    def _all_origins(self) -> list[Origin]:
        return list(dict.fromkeys(origin for each in self._origins for origin in each.values()))

    def _found(self, origin: Origin, layer: int) -> State:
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
        design, capture = self._design, self._store.capture
        origins = [origin for origin in self._all_origins() if origin.text]
        are_last = all(_policy(setting, is_captured=True) == "last" for setting in design.settings)
        prompts = [as_prompt(design, str(origin.text)) for origin in origins]
        runs = capture(self._engine, prompts, self._layers, "last" if are_last else "all")
        for origin, run in zip(origins, runs, strict=True):
            self._states |= {(origin, s.layer): s for s in self._whole(run.states, run.warnings)}
        if any(setting.relative for setting in design.settings):
            texts = list(dict.fromkeys(item.prompt for item in design.items))
            runs = capture(
                self._engine, [as_prompt(design, t) for t in texts], self._layers, "last"
            )
            for text, run in zip(texts, runs, strict=True):
                for state in self._whole(run.states, run.warnings):
                    self._norms[text, state.layer] = _typical_norm(state)

    def _whole(self, states: list[State], warnings: Iterable[str]) -> list[State]:
        if missing := set(self._layers) - {state.layer for state in states}:
            raise NotFound(
                f"The engine left no State at layer {min(missing)}. {' '.join(warnings)}"
            )
        return states

    def _sources(
        self, item: Item, origins: dict[Arm, Origin], unit: str, setting: Setting
    ) -> Sources:
        """Items that share a source share its controls, so that each is held to a like test."""
        design, store = self._design, self._store
        states = {arm: [self._shaped(origin, item, setting)] for arm, origin in origins.items()}
        (source,) = states["source"]
        if "random" in design.arms:
            draws = range(design.random_seeds)
            states["random"] = [controls.random(store, source, design.seed, unit, d) for d in draws]
        if "shuffled" in design.arms:
            states["shuffled"] = [controls.shuffled(store, source, design.seed, unit)]
        alphas = {arm: self._alpha(item, setting, own[0]) for arm, own in states.items()}
        for arm in origins:  # Whatever would refuse every run refuses the experiment, now.
            mount = mount_of(setting, states[arm][0].id, alphas[arm])
            mounting.prepare(store, self._card, mount).require_reached(design.max_tokens)
        ids = {arm: [state.id for state in own] for arm, own in states.items()}
        return Sources(states=ids, alphas=alphas, rows=source.rows)

    def _shaped(self, origin: Origin, item: Item, setting: Setting) -> State:
        state = self._found(origin, setting.layer)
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
            cue = (
                self._engine.tokenize(item.prompt) if isinstance(self._engine, TorchEngine) else []
            )
            return rows.fewer(self._store, state, setting.keep, setting.choose, cue)
        is_one_each = isinstance(setting.positions, list) and len(setting.positions) > 1
        if setting.takes_a_trace:
            return state
        count = len(setting.positions) if is_one_each else 1
        return self._store.derive.slice(state, range(-count, 0))

    def _alpha(self, item: Item, setting: Setting, state: State) -> float:
        alpha = setting.alpha or 0.0
        if not setting.relative:
            return alpha
        if not (norm := _typical_norm(state)):
            raise InvalidInput(f"{state} is zero, so no alpha gives it a norm. Use another State.")
        return alpha * self._norms[item.prompt, setting.layer] / norm


def _policy(setting: Setting, *, is_captured: bool) -> CapturePolicy | None:
    """None takes a stored State as it is."""
    if setting.policy or not is_captured:
        return setting.policy
    return "all" if setting.takes_a_trace else "last"


def _typical_norm(state: State) -> float:
    return float(np.median(tensors.row_norms(state.tensor)))


def _origins(design: Design, number: int) -> dict[Arm, Origin]:
    item = design.items[number]
    origins: dict[Arm, Origin] = {"source": Origin(item.source, item.state)}
    if "unrelated" in design.arms:
        origins["unrelated"] = _unrelated(design.items, number)
    return origins


def _unrelated(items: list[Item], number: int) -> Origin:
    """The item's own choice, or else the next item of its group that does not hold its answer."""
    item = items[number]
    if item.unrelated or item.unrelated_state:
        return Origin(None if item.unrelated_state else item.unrelated, item.unrelated_state)
    answer = (item.target or "").strip().casefold()
    for step in range(1, len(items)):
        other = items[(number + step) % len(items)]
        said = f"{other.source or ''} {other.text or ''} {other.target or ''}".casefold()
        is_other = (other.source, other.state) != (item.source, item.state)
        if other.group == item.group and is_other and not (answer and answer in said):
            return Origin(other.source, other.state)
    raise InvalidInput(
        f"Item {item.id} has no other in its group to lend an unrelated State. Give it `unrelated` "
        "text or an `unrelated_state`, or take that arm out of `arms`."
    )
