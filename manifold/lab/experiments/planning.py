"""Fixing everything that a result depends on, before the first run."""

import hashlib
import json
import platform
from collections.abc import Callable, Iterator
from importlib.metadata import version

import numpy as np

from manifold.engines.protocol import Engine
from manifold.engines.torch import TorchEngine
from manifold.engines.vllm import capabilities
from manifold.errors import Incompatible, InvalidInput
from manifold.lab.experiments import analysis
from manifold.lab.experiments.arms import Materials
from manifold.lab.experiments.trials import target_tokens
from manifold.schemas import names
from manifold.schemas.experiments import Design, Experiment, FrozenPlan, Setting
from manifold.store import Store


def load_engine(design: Design, device: str | None = None) -> Engine:
    if design.model is None:
        raise InvalidInput("The file names no `model`. Add one, or give an engine.")
    return TorchEngine(design.model, adapter=design.adapter, device=device, dtype=design.dtype)


def freeze(
    store: Store, engine: Engine, design: Design, notify: Callable[[str], None]
) -> Experiment:
    """The same design on the same engine is the same experiment, and is frozen only once."""
    card, storage = engine.describe(), store.storage
    _require_model(store, design, card.model)
    design, limits = _within_reach(design, engine)
    materials = Materials(store, engine, design)
    units = materials.units()
    limits += [*_beyond_a_hit(design, engine), *analysis.power_limits(design, units)]
    for limit in limits:
        notify(limit)
    versions = _versions(engine)
    design_hash = _digest(
        [design.model_dump(mode="json"), card.model, versions, materials.stored()]
    )
    if not (known := _with_design(store, design_hash)):
        sources = materials.make()
        limits += materials.notes
        plan = FrozenPlan(
            design=design,
            model=card.model,
            versions=versions,
            limits=limits,
            units=units,
            sources=sources,
        )
        document = plan.model_dump_json()
        with storage.write():
            storage.experiments.freeze(_sha256(document), design_hash, document)
        known = _with_design(store, design_hash)
    (experiment,) = known
    done = f", {experiment.items_done:,} of them done" if experiment.items_done else ""
    notify(f"Frozen as {experiment.hash[:8]}: {experiment.items:,} items{done}.")
    return experiment


def _require_model(store: Store, design: Design, running: str) -> None:
    if design.model is None:
        return
    asked, name_of = names.short_model_name(design.model), store.storage.models.canonical_name
    base, plus, _ = running.rpartition("+") if design.adapter else (running, "", "")
    is_same = name_of(asked) == name_of(base) or base.endswith(f"/{design.model.lstrip('./')}")
    if not is_same or bool(plus) != bool(design.adapter):
        raise Incompatible(
            f"The file is for {design.model}, and the engine runs {running}. Change the file's "
            "`model`, or leave it out."
        )


def _within_reach(design: Design, engine: Engine) -> tuple[Design, list[str]]:
    """The design without what cannot be had, and a sentence for each such thing."""
    limits, arms, settings = [], list(dict.fromkeys(design.arms)), design.settings
    has_targets, has_logits = design.items[0].target is not None, isinstance(engine, TorchEngine)
    if not has_logits:
        limits.append("This engine gives no logits, so there is no KL and no log-probability.")
        if design.measure == "logprob":
            raise Incompatible(f"{limits[0]} Set `measure` to `hit` or `rating`.")
        captures = any(item.source for item in design.items)
        reasons = [_beyond_vllm(setting, captures=captures) for setting in settings]
        limits += [
            f"Left out, as it cannot {r}: {s}." for s, r in zip(settings, reasons, strict=True) if r
        ]
        settings = [
            setting for setting, reason in zip(settings, reasons, strict=True) if not reason
        ]
        if not settings:
            raise Incompatible(f"{limits[-1]} No setting is left. Use the in-process engine.")
    if "text" in arms and not all(item.text or item.source for item in design.items):
        arms.remove("text")
        limits.append("There is no explicit-text arm, as an item has neither `source` nor `text`.")
    automatic = "logprob" if has_logits else "hit"
    measure = design.measure or (automatic if has_targets else design.rubric and "rating")
    if measure is None:
        limits.append("With no `target` and no `rubric`, nothing can be called specific.")
    return design.model_copy(
        update={"arms": arms, "settings": settings, "measure": measure}
    ), limits


def _beyond_a_hit(design: Design, engine: Engine) -> Iterator[str]:
    if not isinstance(engine, TorchEngine) or design.items[0].target is None:
        return
    longest = max(len(target_tokens(engine, design, item, item.prompt)) for item in design.items)
    if longest > design.max_tokens:
        told = f"A target has {longest} tokens, so no reply can hit it until max_tokens is raised."
        if design.measure == "hit":
            raise InvalidInput(told)
        yield told


def _beyond_vllm(setting: Setting, *, captures: bool) -> str | None:
    if setting.positions not in capabilities.PLACEMENTS or setting.layer < 0:
        return "mount there"
    if captures and setting.policy not in capabilities.PROMPT_POLICIES:
        return "capture that of a prompt"
    return None


def _versions(engine: Engine) -> dict[str, str]:
    own = {"manifold": version("manifold-store"), "python": platform.python_version()}
    if isinstance(engine, TorchEngine):
        return own | {"numpy": np.__version__} | engine.versions()
    return own | {
        "numpy": np.__version__,
        "engine": f"{engine.describe().engine}, of unknown version",
    }


def _with_design(store: Store, design_hash: str) -> list[Experiment]:
    return [each for each in store.storage.experiments.all() if each.design_hash == design_hash]


def _digest(value: object) -> str:
    return _sha256(json.dumps(value, sort_keys=True))


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
