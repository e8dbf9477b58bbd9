"""Freeze an experiment: fix everything that its result depends on, before the first run."""

import hashlib
import json
import platform
from collections.abc import Callable, Iterator
from importlib.metadata import version

import numpy as np

from manifold.engines.protocol import Capabilities, Engine, capabilities_of
from manifold.engines.torch import TorchEngine
from manifold.errors import Incompatible, InvalidInput, NotFound
from manifold.lab.experiments import analysis, removal
from manifold.lab.experiments.arms import ArmBuilder
from manifold.lab.experiments.records import Design, Experiment, FrozenPlan, Setting
from manifold.lab.experiments.trials import can_score_targets, target_tokens
from manifold.schemas import names
from manifold.storage import Storage
from manifold.store import Store


def load_engine(design: Design, device: str | None = None) -> Engine:
    """Load the model that a design names, to run in this process."""
    if design.model is None:
        raise InvalidInput("The file names no `model`. Add one, or give an engine.")
    return TorchEngine(design.model, adapter=design.adapter, device=device, dtype=design.dtype)


def freeze(
    store: Store, engine: Engine, design: Design, notify: Callable[[str], None]
) -> Experiment:
    """Make the States that a design mounts, and store its plan under the plan's hash.

    The same design on the same engine is the same experiment, and is frozen only once.
    """
    model, storage, capabilities = engine.describe().model, store.storage, capabilities_of(engine)
    _require_model(storage, design, model)
    design, limits = _fit_to_engine(design, capabilities)
    builder = ArmBuilder(store, engine, design)
    units = builder.units()
    limits += [*_check_target_length(design, capabilities), *analysis.power_limits(design, units)]
    for limit in limits:
        notify(limit)
    versions = _versions(engine)
    inputs = [design.model_dump(mode="json"), model, versions, builder.stored_ids()]
    design_hash = _sha256(json.dumps(inputs, sort_keys=True))
    if not (frozen := _find_by_design(storage, design_hash)):
        try:
            with storage.experiments.running(design_hash):
                sources = builder.build()
        except (InvalidInput, Incompatible, NotFound):
            removal.remove_states(storage, design_hash)  # No plan will ever lead to them.
            raise
        plan = FrozenPlan(
            design=design,
            model=model,
            versions=versions,
            limits=limits + builder.notes,
            units=units,
            sources=sources,
        ).model_dump_json()
        with storage.write():
            storage.experiments.put_plan(_sha256(plan), design_hash, plan)
        frozen = _find_by_design(storage, design_hash)
    (experiment,) = frozen
    done = f", {experiment.items_done:,} of them done" if experiment.items_done else ""
    notify(f"Frozen as {experiment.hash[:8]}: {experiment.items:,} items{done}.")
    return experiment


def _require_model(storage: Storage, design: Design, running: str) -> None:
    """Refuse an engine that runs another model than the design names."""
    if design.model is None:
        return
    asked, name_of = names.short_model_name(design.model), storage.models.canonical_name
    base, plus, _ = running.rpartition("+") if design.adapter else (running, "", "")
    is_same = name_of(asked) == name_of(base) or base.endswith(f"/{design.model.lstrip('./')}")
    if not is_same or bool(plus) != bool(design.adapter):
        raise Incompatible(
            f"The file is for {design.model}, and the engine runs {running}. Change the file's "
            "`model`, or leave it out."
        )


def _fit_to_engine(design: Design, capabilities: Capabilities) -> tuple[Design, list[str]]:
    """Drop what cannot be run and settle the measure. Also return a sentence for each loss."""
    limits, has_logprob = [], can_score_targets(capabilities)
    if not capabilities.logits:
        limits.append("This engine gives no logits, so there is no KL and no log-probability.")
    elif not has_logprob:
        limits.append("This engine cannot force a target's tokens, so there is no log-probability.")
    if design.measure == "logprob" and not has_logprob:
        raise Incompatible(f"{limits[0]} Set `measure` to `hit` or `rating`.")

    settings, captures = [], any(item.source for item in design.items)
    for setting in design.settings:
        if action := _unsupported(setting, capabilities, captures=captures):
            limits.append(f"Left out, as it cannot {action}: {setting}.")
        else:
            settings.append(setting)
    if not settings:
        raise Incompatible(f"{limits[-1]} No setting is left. Use the in-process engine.")

    arms = list(dict.fromkeys(design.arms))
    if "text" in arms and not all(item.text or item.source for item in design.items):
        arms.remove("text")
        limits.append("There is no explicit-text arm, as an item has neither `source` nor `text`.")

    if design.items[0].target is not None:
        measure = design.measure or ("logprob" if has_logprob else "hit")
    elif design.rubric:
        measure = design.measure or "rating"
    else:
        measure = None
        limits.append("With no `target` and no `rubric`, nothing can be called specific.")
    fitted = design.model_copy(update={"arms": arms, "settings": settings, "measure": measure})
    return fitted, limits


def _unsupported(setting: Setting, capabilities: Capabilities, *, captures: bool) -> str | None:
    """Say what the engine cannot do for a setting, as a phrase to follow "cannot"."""
    if not capabilities.can_mount(setting.positions, setting.layer):
        return "mount there"
    if captures and not capabilities.can_capture_prompt(setting.policy):
        return "capture that of a prompt"
    return None


def _check_target_length(design: Design, capabilities: Capabilities) -> Iterator[str]:
    """Warn of a target that is longer than any reply, or refuse it if the measure is `hit`."""
    if (tokenizer := capabilities.tokenizer) is None or design.items[0].target is None:
        return
    longest = max(len(target_tokens(tokenizer, design, item, item.prompt)) for item in design.items)
    if longest > design.max_tokens:
        limit = f"A target has {longest} tokens, so no reply can hit it until max_tokens is raised."
        if design.measure == "hit":
            raise InvalidInput(limit)
        yield limit


def _versions(engine: Engine) -> dict[str, str]:
    ours = {
        "manifold": version("manifold-store"),
        "python": platform.python_version(),
        "numpy": np.__version__,
    }
    if engine_versions := capabilities_of(engine).versions:
        return ours | engine_versions()
    return ours | {"engine": f"{engine.describe().engine}, of unknown version"}


def _find_by_design(storage: Storage, design_hash: str) -> list[Experiment]:
    rows = storage.experiments.all()
    return [Experiment(**row._asdict()) for row in rows if row.design_hash == design_hash]


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
