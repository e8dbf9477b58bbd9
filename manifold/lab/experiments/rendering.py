"""A report in words and cells, as the terminal and the page both show it."""

from manifold.lab.experiments.records import ArmSummary, Effect, ExperimentReport, Verdicts

MEASURES = {
    "logprob": "the target's log-probability, in nats",
    "hit": "the share of replies that begin with the target",
    "rating": "the blinded rating",
}
_COLUMNS = {"hit": ".0%", "logprob": ".2f", "rating": ".2f", "kl": ".3f", "changed": ".0%"}


def verdicts(found: Verdicts) -> str:
    answers = zip(
        ("Applied", "Changed behaviour", "Specific to the source"),
        dict(found).values(),
        strict=True,
    )
    return " ".join(f"{question}: {'yes' if answer else 'NO'}." for question, answer in answers)


def method(report: ExperimentReport) -> str:
    if report.measure is None:
        return "There is no measure, and so no effect."
    return (
        f"Effects are the source less that arm, in {MEASURES[report.measure]}, with "
        f"{1 - report.level:.0%} intervals. Each p is corrected for the whole sweep."
    )


def arm_rows(
    report: ExperimentReport, arms: list[ArmSummary], effects: list[Effect]
) -> list[list[str]]:
    """The first row is the header. A measure that the experiment lacks has no column."""
    shown = [name for name in _COLUMNS if getattr(report.baselines[0], name) is not None]
    against = {effect.against: effect for effect in effects}
    rows = [
        ["arm", "items", *shown, *(["effect", "interval", "p", "wrong way"] if effects else [])]
    ]
    for arm in arms:
        figures = [_figure(getattr(arm, name), _COLUMNS[name]) for name in shown]
        compared = _compared(against[arm.arm]) if arm.arm in against else [""] * 4
        rows.append([arm.arm, f"{arm.items:,}", *figures, *(compared if effects else [])])
    return rows


def _compared(effect: Effect) -> list[str]:
    interval = "-" if effect.low is None else f"{effect.low:+.2f} to {effect.high:+.2f}"
    return [f"{effect.mean:+.2f}", interval, f"{effect.p_value:.4f}", f"{effect.wrong_way:.0%}"]


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
