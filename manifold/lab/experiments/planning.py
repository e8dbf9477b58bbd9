"""Freeze an experiment: fix everything that its result depends on, before the first run."""

import json
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version

import numpy as np

from manifold.engines.protocol import Capabilities, Engine, capabilities_of
from manifold.engines.torch import TorchEngine
from manifold.errors import Incompatible, InvalidInput, NotFound
from manifold.lab.experiments import findings, operations
from manifold.lab.experiments.arms import ArmBuilder
from manifold.lab.experiments.records import Design, FrozenPlan, Setting, StoredPlan
from manifold.lab.experiments.trials import can_score_targets, target_tokens
from manifold.runs.mounting import canonical_model_name
from manifold.schemas import names
from manifold.storage.catalog.experiments import running
from manifold.store import BaseStore


def load_engine(design: Design, device: str | None = None) -> Engine:
    """Load the model that a design names, to run in this process."""
    if design.model is None:
        raise InvalidInput("The file names no `model`. Add one, or give an engine.")
    return TorchEngine(design.model, adapter=design.adapter, device=device, dtype=design.dtype)


def freeze(
    store: BaseStore, engine: Engine, design: Design, notify: Callable[[str], None]
) -> StoredPlan:
    """Make the States that a design mounts, and store its plan under the plan's hash.

    The same design on the same engine is the same experiment, and is frozen only once.
    """
    model, call, capabilities = engine.describe().model, store.backend.call, capabilities_of(engine)
    _require_model(store, design, model)
    design, limits = _fit_to_engine(design, capabilities)
    builder = ArmBuilder(store, engine, design)
    units = builder.units()
    limits += [*_check_target_length(design, capabilities), *findings.power_limits(design, units)]
    for limit in limits:
        notify(limit)
    versions = _versions(engine)
    inputs = [design.model_dump(mode="json"), model, versions, builder.stored_ids()]
    design_hash = operations.sha256(json.dumps(inputs, sort_keys=True))
    if not (frozen := call(operations.find_plans, design_hash).plans):
        try:
            with running(design_hash):
                sources = builder.build()
        except (InvalidInput, Incompatible, NotFound):
            call(operations.abandon_design, design_hash)  # No plan will ever lead to them.
            raise
        plan = FrozenPlan(
            design=design,
            model=model,
            versions=versions,
            limits=limits + builder.notes,
            units=units,
            sources=sources,
        ).model_dump_json()
        frozen = call(operations.put_plan, plan.encode(), design_hash).plans
    experiment = frozen[0].experiment
    done = f", {experiment.items_done:,} of them done" if experiment.items_done else ""
    notify(f"Frozen as {experiment.hash[:8]}: {experiment.items:,} items{done}.")
    return frozen[0]


def _require_model(store: BaseStore, design: Design, model: str) -> None:
    """Refuse an engine that runs another model than the design names."""
    if design.model is None:
        return
    asked, name_of = names.short_model_name(design.model), partial(canonical_model_name, store)
    base, plus, _ = model.rpartition("+") if design.adapter else (model, "", "")
    if bool(plus) != bool(design.adapter) or not (
        name_of(asked) == name_of(base) or base.endswith(f"/{design.model.lstrip('./')}")
    ):
        raise Incompatible(
            f"The file is for {design.model}, and the engine runs {model}. Change the file's "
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
