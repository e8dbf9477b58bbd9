"""All of one item's runs, each measured against the item's control."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from manifold.engines.protocol import Engine, Prompt
from manifold.engines.torch import TorchEngine
from manifold.errors import InvalidInput, Unverified
from manifold.lab import statistics
from manifold.schemas import hashing
from manifold.schemas.exchanges import Run
from manifold.schemas.experiments import Arm, Design, ExperimentItem, FrozenPlan, Setting, Trial
from manifold.schemas.mounts import Mount
from manifold.store import Store


def run_item(store: Store, engine: Engine, plan: FrozenPlan, number: int) -> list[Trial]:
    design, item = plan.design, plan.design.items[number]
    bench = _Bench(store, engine, design, item)
    trials = [bench.trial("none", item.prompt)]
    if "repeat" in design.arms:
        trials.append(bench.trial("repeat", item.prompt))
    if "text" in design.arms:
        said = str(item.text or item.source)
        gap = "" if said[-1].isspace() or item.prompt[0].isspace() else " "
        trials.append(bench.trial("text", said + gap + item.prompt))
    for place, (setting, sources) in enumerate(
        zip(design.settings, plan.sources[number], strict=True)
    ):
        bench.blank = None
        if setting.positions == "prefix" and "blank" in design.arms:
            nothing = Mount(
                sources.states["source"][0],
                layer=setting.layer,
                positions="prefix",
                mode="add",
                alpha=0,
            )
            trials.append(bench.trial("blank", item.prompt, nothing, setting=place))
        for arm, states in sources.states.items():
            for draw, state in enumerate(states):
                mount = mount_of(setting, state, sources.alphas[arm])
                trials.append(bench.trial(arm, item.prompt, mount, setting=place, draw=draw))
    return trials


def as_prompt(design: Design, text: str) -> Prompt:
    return [{"role": "user", "content": text}] if design.chat else text


def mount_of(setting: Setting, state_id: str, alpha: float) -> Mount:
    """The State is already shaped, so all its rows are used."""
    settings = setting.model_dump(include={"layer", "mode", "positions"})
    return Mount(state_id, alpha=alpha, rows=slice(None), **settings)


@dataclass
class _Bench:
    store: Store
    engine: Engine
    design: Design
    item: ExperimentItem
    control: Run | None = None
    blank: Run | None = None
    """With the present setting's placeholders, and nothing written over them."""

    def trial(
        self,
        arm: Arm,
        text: str,
        mount: Mount | None = None,
        *,
        setting: int | None = None,
        draw: int = 0,
    ) -> Trial:
        about: dict[str, object] = {
            "item": self.item.id,
            "arm": arm,
            "setting": setting,
            "draw": draw,
        }
        about["source"] = mount and str(mount.source)
        try:
            run = self._generate(text, mount)
            self.control = self.control or run
            self.blank = run if arm == "blank" else self.blank
            return Trial.model_validate(about | self._measured(run, text, mount))
        except (Unverified, InvalidInput) as error:
            if mount is None:
                raise
            return Trial.model_validate(about | self._left_out(error))

    def _left_out(self, error: Unverified | InvalidInput) -> dict[str, Any]:
        """A mount can also break the model, by overflowing it."""
        if not isinstance(error, Unverified):
            return {"unverified": str(error)}
        (receipt,) = self.store.receipts(error.candidates[0])
        return {
            "unverified": receipt.reason,
            "receipts": [receipt.id],
            "request_id": next(iter(receipt.request_ids), None),
            "children": receipt.children,
        }

    def _generate(self, text: str, mount: Mount | None, forced: list[int] | None = None) -> Run:
        design, count = self.design, len(forced or ())
        return self.store.generate(
            self.engine,
            as_prompt(design, text),
            mount or (),
            max_tokens=max(design.max_tokens, count),
            min_tokens=max(design.min_tokens, count),
            temperature=design.temperature,
            seed=design.seed,
            forced=forced or (),
            logits=isinstance(self.engine, TorchEngine),
        )

    def _measured(self, run: Run, text: str, mount: Mount | None) -> dict[str, Any]:
        found: dict[str, Any] = {"text": run.text, "request_id": run.request_id}
        runs, target = [run], self.item.target
        if target is not None:
            found["hit"] = begins_with(run.text, target)
        if isinstance(self.engine, TorchEngine) and self.control and run.logits is not None:
            found["logits_hash"] = hashing.content_hash(run.logits.tobytes())
            found["kl"] = _kl(run, self.control)
            found["kl_from_blank"] = self.blank and _kl(run, self.blank)
            if target is not None:
                tokens = target_tokens(self.engine, self.design, self.item, text)
                if min(_shared(run.token_ids, tokens) + 1, len(run.logits)) < len(tokens):
                    runs.append(self._generate(text, mount, tokens))
                found["logprob"] = _logprob(runs[-1], tokens)
        found["receipts"] = [receipt.id for each in runs for receipt in each.receipts]
        return found | {"children": [state.id for state in run.states], "warnings": run.warnings}


def target_tokens(
    engine: TorchEngine, design: Design, item: ExperimentItem, after: str
) -> list[int]:
    """A word after raw text is a token that holds its space."""
    target = str(item.target)
    is_joined = design.chat or after[-1].isspace() or after[-1] in "\"'([{“" or target[0].isspace()
    return engine.tokenize(target if is_joined else f" {target}")


def begins_with(reply: str, target: str) -> bool:
    """As whole words, whatever the case, and past any opening space or quotation mark."""
    return bool(re.match(rf"[\s\"'“‘*]*{re.escape(target.strip())}(?!\w)", reply, re.IGNORECASE))  # noqa: RUF001


def _kl(run: Run, control: Run) -> float:
    """The mean over the positions at which the two had read the same reply so far."""
    assert run.logits is not None and control.logits is not None
    count = min(_shared(run.token_ids, control.token_ids) + 1, len(run.logits), len(control.logits))
    return float(statistics.kl_divergence(run.logits[:count], control.logits[:count]).mean())


def _logprob(run: Run, tokens: list[int]) -> float:
    assert run.logits is not None
    if len(run.logits) < len(tokens):
        raise InvalidInput("The reply was stopped inside the target. Shorten the target or prompt.")
    chances = statistics.log_softmax(run.logits[: len(tokens)])
    return float(chances[np.arange(len(tokens)), tokens].sum())


def _shared(a: list[int] | None, b: list[int] | None) -> int:
    pairs = list(zip(a or (), b or (), strict=False))
    return next((place for place, (x, y) in enumerate(pairs) if x != y), len(pairs))
