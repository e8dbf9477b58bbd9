"""The verified runs as numbers: a value for each item, or NaN where it has none."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from manifold.lab.experiments import ratings
from manifold.schemas.experiments import BASELINES, Arm, Trial
from manifold.schemas.findings import ArmSummary
from manifold.schemas.tensors import Array

NEGLIGIBLE_KL = 0.01
NEGLIGIBLE_LOGPROB = 0.1


class Table:
    def __init__(self, digest: str, trials: Sequence[Trial], rated: Mapping[str, float]) -> None:
        self._controls = {trial.item: trial for trial in trials if trial.arm == "none"}
        self.items = list(self._controls)
        self._runs: defaultdict[tuple[int | None, Arm, str], list[Trial]] = defaultdict(list)
        for trial in trials:
            if trial.unverified is None:
                self._runs[trial.setting, trial.arm, trial.item].append(trial)
        self._readers: dict[str, Callable[[Trial], float | None]] = {
            "hit": lambda trial: trial.hit,
            "logprob": lambda trial: trial.logprob,
            "rating": lambda trial: rated.get(ratings.code(digest, trial)) if rated else None,
            "kl": lambda trial: trial.kl,
            "changed": self._has_changed,
        }

    def values(self, setting: int | None, arm: Arm, measure: str, draw: int | None = None) -> Array:
        """`random` gives its mean over the seeds, unless one `draw` is asked for."""
        read, place, values = self._readers[measure], None if arm in BASELINES else setting, []
        for item in self._controls:
            runs = [
                run for run in self._runs.get((place, arm, item), ()) if draw in (None, run.draw)
            ]
            own = [value for value in map(read, runs) if value is not None]
            values.append(sum(own) / len(own) if own else np.nan)
        return np.array(values, np.float64)

    def summary(self, setting: int | None, arm: Arm) -> ArmSummary:
        present = {name: present_in(self.values(setting, arm, name)) for name in self._readers}
        means = {name: float(own.mean()) if len(own) else None for name, own in present.items()}
        return ArmSummary(arm=arm, items=len(present["changed"]), **means)

    def repeats_exactly(self) -> bool:
        """Whether every repeat gave the control's logits, bit for bit."""
        return all(
            control.logits_hash is not None
            and [run.logits_hash for run in self._runs.get((None, "repeat", item), ())]
            == [control.logits_hash]
            for item, control in self._controls.items()
        )

    def _has_changed(self, trial: Trial) -> bool:
        """Placeholders alone change a reply, so a prefix is held against them."""
        control, kl = self._controls[trial.item], trial.kl
        blanks = self._runs.get((trial.setting, "blank", trial.item))
        if blanks and trial.arm != "blank":
            control, kl = blanks[0], trial.kl_from_blank
        moved = abs((trial.logprob or 0) - (control.logprob or 0)) > NEGLIGIBLE_LOGPROB
        return trial.text != control.text or (kl or 0) > NEGLIGIBLE_KL or moved


def present_in(values: Array) -> Array:
    return np.asarray(values[~np.isnan(values)])
