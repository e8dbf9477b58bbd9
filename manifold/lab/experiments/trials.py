"""Run an item's trials, and measure each against the run in which nothing is mounted."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from manifold.engines.protocol import Capabilities, Engine, Prompt, Tokenizer, capabilities_of
from manifold.errors import InvalidInput, Unverified
from manifold.lab import statistics
from manifold.lab.experiments.records import Arm, Design, ExperimentItem, FrozenPlan, Setting, Trial
from manifold.schemas import hashing
from manifold.schemas.mounts import Mount
from manifold.schemas.runs import Run
from manifold.store import BaseStore


def run_item(store: BaseStore, engine: Engine, plan: FrozenPlan, index: int) -> list[Trial]:
    """Run the item at `index` in every arm: the baselines, and then each setting's mounts."""
    design, item = plan.design, plan.design.items[index]
    runner = _TrialRunner(store, engine, capabilities_of(engine), design, item)
    trials = [runner.run("none", item.prompt)]
    if "repeat" in design.arms:
        trials.append(runner.run("repeat", item.prompt))
    if "text" in design.arms:
        text = str(item.text or item.source)
        gap = "" if text[-1].isspace() or item.prompt[0].isspace() else " "
        trials.append(runner.run("text", text + gap + item.prompt))
    sweep = zip(design.settings, plan.sources[index], strict=True)
    for number, (setting, sources) in enumerate(sweep):
        runner.blank = None
        if setting.positions == "prefix" and "blank" in design.arms:
            source = sources.states["source"][0]
            blank = Mount(source, layer=setting.layer, positions="prefix", mode="add", alpha=0)
            trials.append(runner.run("blank", item.prompt, blank, setting=number))
        for arm, state_ids in sources.states.items():
            for draw, state_id in enumerate(state_ids):
                mount = make_mount(setting, state_id, sources.alphas[arm])
                trials.append(runner.run(arm, item.prompt, mount, setting=number, draw=draw))
    return trials


def as_prompt(design: Design, text: str) -> Prompt:
    """Wrap a text as a user's message, if the design is for a chat."""
    return [{"role": "user", "content": text}] if design.chat else text


def make_mount(setting: Setting, state_id: str, alpha: float) -> Mount:
    """Build a setting's mount. The State already has the right rows, so all of them are used."""
    settings = setting.model_dump(include={"layer", "mode", "positions"})
    return Mount(state_id, alpha=alpha, rows=slice(None), **settings)


def can_score_targets(capabilities: Capabilities) -> bool:
    """Return whether an engine can give a target's log-probability, whatever it would reply."""
    return capabilities.logits and capabilities.forced_tokens and capabilities.tokenizer is not None


def target_tokens(
    tokenizer: Tokenizer, design: Design, item: ExperimentItem, after: str
) -> list[int]:
    """Tokenize an item's target as it would follow `after`, with a space before it if need be."""
    target = str(item.target)
    is_joined = design.chat or after[-1].isspace() or after[-1] in "\"'([{“" or target[0].isspace()
    return tokenizer.tokenize(target if is_joined else f" {target}")


def begins_with(reply: str, target: str) -> bool:
    """Return whether a reply starts with the target, as whole words and in any case.

    Opening spaces, quotation marks and asterisks are ignored.
    """
    return bool(re.match(rf"[\s\"'“‘*]*{re.escape(target.strip())}(?!\w)", reply, re.IGNORECASE))  # noqa: RUF001


@dataclass
class _TrialRunner:
    """Runs one item's trials, and keeps the runs that later ones are measured against."""

    store: BaseStore
    engine: Engine
    capabilities: Capabilities
    design: Design
    item: ExperimentItem
    control: Run | None = None
    """The item's first run, in which nothing is mounted."""
    blank: Run | None = None
    """The run with the current setting's placeholders, and nothing written over them."""

    def run(
        self,
        arm: Arm,
        text: str,
        mount: Mount | None = None,
        *,
        setting: int | None = None,
        draw: int = 0,
    ) -> Trial:
        """Run one trial. If its mount fails, the trial records why in place of any measures."""
        try:
            run = self._generate(text, mount)
            self.control = self.control or run
            if arm == "blank":
                self.blank = run
            fields = self._measure(run, text, mount)
        except (Unverified, InvalidInput) as error:  # The second is a mount that overflows.
            if mount is None:
                raise
            fields = self._describe_failure(error)
        source = str(mount.source) if mount else None
        return Trial(
            item=self.item.id, arm=arm, setting=setting, draw=draw, source=source, **fields
        )

    def _generate(self, text: str, mount: Mount | None, forced: Sequence[int] = ()) -> Run:
        return self.store.generate(
            self.engine,
            as_prompt(self.design, text),
            mount or (),
            max_tokens=max(self.design.max_tokens, len(forced)),
            min_tokens=max(self.design.min_tokens, len(forced)),
            temperature=self.design.temperature,
            seed=self.design.seed,
            forced=forced,
            logits=self.capabilities.logits,
        )

    def _measure(self, run: Run, text: str, mount: Mount | None) -> dict[str, Any]:
        fields: dict[str, Any] = {"text": run.text, "request_id": run.request_id}
        runs, target, tokenizer = [run], self.item.target, self.capabilities.tokenizer
        if target is not None:
            fields["hit"] = begins_with(run.text, target)
        if self.control and run.logits is not None:
            fields["logits_hash"] = hashing.content_hash(run.logits.tobytes())
            fields["kl"] = _kl(run, self.control)
            fields["kl_from_blank"] = self.blank and _kl(run, self.blank)
            if target is not None and tokenizer and can_score_targets(self.capabilities):
                tokens = target_tokens(tokenizer, self.design, self.item, text)
                # If the reply strayed from the target, a second run is forced along it.
                if min(_common_prefix_length(run.token_ids, tokens) + 1, len(run.logits)) < len(
                    tokens
                ):
                    runs.append(self._generate(text, mount, tokens))
                fields["logprob"] = _logprob(runs[-1], tokens)
        fields["receipts"] = [receipt.id for each in runs for receipt in each.receipts]
        return fields | {"children": [state.id for state in run.states], "warnings": run.warnings}

    def _describe_failure(self, error: Unverified | InvalidInput) -> dict[str, Any]:
        if not isinstance(error, Unverified):
            return {"unverified": str(error)}
        (receipt,) = self.store.receipts(error.candidates[0])
        return {
            "unverified": receipt.reason,
            "receipts": [receipt.id],
            "request_id": next(iter(receipt.request_ids), None),
            "children": receipt.children,
        }


def _kl(run: Run, control: Run) -> float:
    """Average the KL over the positions at which the two runs had read the same reply so far."""
    assert run.logits is not None and control.logits is not None
    count = min(
        _common_prefix_length(run.token_ids, control.token_ids) + 1,
        len(run.logits),
        len(control.logits),
    )
    return float(statistics.kl_divergence(run.logits[:count], control.logits[:count]).mean())


def _logprob(run: Run, tokens: list[int]) -> float:
    assert run.logits is not None
    if len(run.logits) < len(tokens):
        raise InvalidInput("The reply was stopped inside the target. Shorten the target or prompt.")
    logprobs = statistics.log_softmax(run.logits[: len(tokens)])
    return float(logprobs[np.arange(len(tokens)), tokens].sum())


def _common_prefix_length(a: list[int] | None, b: list[int] | None) -> int:
    pairs = list(zip(a or (), b or (), strict=False))
    return next((index for index, (x, y) in enumerate(pairs) if x != y), len(pairs))
