"""Compare an adapter with its controls on held-out pairs, a wanted behaviour and unrelated text.

Each of the four things compared is an arm: the untouched model, the adapter, a constant offset, and
a fit to shuffled pairs. Intervals and tests are over the groups that are independent.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from manifold import validation
from manifold.engines.protocol import Engine, ModelInternals, Prompt, TokenScores
from manifold.errors import Incompatible, InvalidInput
from manifold.lab import figures, statistics
from manifold.lab.adapters import datasets, prompt_items
from manifold.lab.adapters.records import AdapterEvaluation, BehaviorScores, Pairs, UnrelatedScores
from manifold.lab.adapters.storage import AdapterArrays, AdapterRef, load_adapter
from manifold.runs import mounting
from manifold.schemas.adapters import (
    SIGNIFICANCE,
    AdapterArm,
    AdapterCard,
    AdapterWeights,
    ArmMean,
    HeldOutScores,
    Interval,
)
from manifold.schemas.tensors import Array
from manifold.store import BaseStore

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ROUNDING = 1e-9
"""A lead below this share of the untouched model's loss is a tie."""
_WINDOW_TOKENS = 512
"""How much of a passage is read at a time. The logits of a window are all in memory at once."""

_FORM_WARNINGS = {
    True: "It was fitted on chats, and is tested on plain text. Add --chat to test it as fitted.",
    False: "It was fitted on plain text, and is tested on chats. Give text, without --chat.",
}
_ARM_STYLES = {
    "untouched": ("untouched", figures.COLOURS[-1]),
    "adapter": ("adapter", figures.COLOURS[0]),
    "offset": ("constant offset", figures.COLOURS[1]),
    "shuffled": ("shuffled pairs", figures.COLOURS[2]),
}

_ArmScores = dict[AdapterArm, TokenScores]


class _Sample(NamedTuple):
    """A prompt with its target, or a window of a passage, ready to be scored."""

    location: str
    tokens: list[int]
    first_scored: int
    first_adapted: int
    """The first token at which a residual adapter acts."""
    group: str
    prompt: Prompt = ""


def evaluate(
    store: BaseStore,
    adapter: AdapterRef,
    engine: Engine | None = None,
    *,
    pairs: Pairs | None = None,
    behavior: prompt_items.PromptItems | None = None,
    unrelated: prompt_items.Passages | None = None,
    chat: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> AdapterEvaluation:
    """Score an adapter beside the untouched model, a constant offset and a fit to shuffled pairs.

    Pairs and prompts that the adapter was fitted on are left out. Nothing is stored.

    The intervals are not corrected for their number, and are too narrow over a few groups. So the
    verdicts rest on flipping the signs of whole groups instead. Pairs from your own arrays name no
    prompts, so keep those out of `behavior` yourself.

    Args:
        store: The store that has the adapter.
        adapter: An adapter, its name, or 8 or more digits of its id.
        engine: An engine that gives access to the adapter's model, such as a `TorchEngine`. Only
            `behavior` and `unrelated` need it.
        pairs: New pairs from the adapter's place. Without them, the held-out scores are the fit's.
        behavior: Prompts, each with the `target` that should follow: JSON Lines, or a list.
        unrelated: Text that should not be disturbed: a file with a passage a line, or a list.
        chat: Send each text prompt of `behavior` as a user's message.
        progress: Called with (done, total) after each prompt or window of a passage.

    Returns:
        Each arm's means, with 95% bootstrap intervals, for whatever was given. `findings` has a
        verdict for each control, on the pairs and on the behaviour.

    Raises:
        NotFound: The store has no such adapter.
        Incompatible: The engine or the pairs are of another model or place, or the engine gives no
            access to its model.
        InvalidInput: A prompt has no target, or the adapter was fitted on everything given.
        Unverified: The adapter did not act on every token that it should have.
    """
    card, arrays = load_adapter(store, adapter)
    if pairs is None:
        held_out, warnings = card.held_out, list(card.warnings)
    else:
        held_out = _score_new_pairs(store, card, arrays, pairs)
        warnings = held_out.warnings
    if behavior is None and unrelated is None:
        return AdapterEvaluation(adapter=card, held_out=held_out, warnings=warnings)

    internals = datasets.require_internals(engine)
    mounting.require_fitted_for(store, internals.card, card)
    given = [] if behavior is None else _prompt_samples(internals, behavior, chat=chat)
    prompts = [sample for sample in given if not _was_trained_on(sample, arrays)]
    if given and not prompts:
        raise InvalidInput("The adapter was fitted on every one of these prompts. Give others.")
    if card.chat is not None and any(isinstance(s.prompt, str) == card.chat for s in prompts):
        warnings.append(_FORM_WARNINGS[card.chat])
    if seen := len(given) - len(prompts):
        warnings.append(f"Left out: {validation.counted(seen, 'prompt')} that it was fitted on.")
    windows = [] if unrelated is None else _window_samples(internals, unrelated)

    scores = []
    for each in _score_samples(internals, card, arrays, prompts + windows):
        scores.append(each)
        if progress:
            progress(len(scores), len(prompts) + len(windows))
    return AdapterEvaluation(
        adapter=card,
        held_out=held_out,
        behavior=_behavior_scores(prompts, scores[: len(prompts)]) if prompts else None,
        unrelated=_unrelated_scores(windows, scores[len(prompts) :]) if windows else None,
        warnings=warnings,
    )


def figure(found: AdapterEvaluation) -> "Figure":
    """Plot an evaluation: each arm's mean and its 95% interval.

    Args:
        found: What `evaluate` returned.

    Returns:
        A matplotlib figure with a panel for each measure, and the arms down the side.

    Raises:
        Unavailable: The `plot` extra is not installed.
    """
    held_out, behavior, unrelated = found.held_out, found.behavior, found.unrelated
    panels = [(f"{held_out.pairs:,} held-out pairs", "relative squared error", held_out.error)]
    if behavior:
        title = f"{behavior.items:,} prompts"
        panels.append((title, "log-probability of target", behavior.logprob))
        panels.append((title, "greedy success", behavior.success))
    if unrelated:
        panels.append((f"{unrelated.tokens:,} unrelated tokens", "KL, nats a token", unrelated.kl))

    canvas = figures.new_figure(max(1.2 + 2 * len(panels), 5), 2.2)
    row = canvas.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, measure, arms) in zip(row, panels, strict=True):
        _plot_arms(axes, arms)
        axes.set_title(title, fontsize=9)
        axes.set_xlabel(measure, fontsize=9)
    row[0].set_ylim(len(_ARM_STYLES) - 0.5, -0.5)
    heading = f"{found.adapter.name}: rank {found.adapter.rank} at {found.adapter.site}"
    canvas.suptitle(heading, fontsize=9, parse_math=False, wrap=True)
    figures.add_caption(canvas, [*found.findings, *found.caveats])
    return canvas


def score_held_out(
    pairs: Pairs, rows: Array, arms: Mapping[AdapterArm, AdapterWeights]
) -> HeldOutScores:
    """Score each arm on these rows, and find the arms that the adapter clearly beats."""
    x, changes = pairs.x[rows], wanted_changes(pairs, rows)
    errors: dict[AdapterArm, Array] = {"untouched": (changes**2).sum(axis=1)}
    errors |= {arm: squared_errors(weights, x, changes) for arm, weights in arms.items()}
    if not (scale := errors["untouched"].mean()):
        raise InvalidInput(
            "In the held-out pairs the model already gives Y, so there is no change to explain. "
            "Check that the two sides differ."
        )
    labels, groups = np.unique(pairs.group[rows], return_inverse=True)
    return HeldOutScores(
        pairs=len(x),
        groups=len(labels),
        error=compare_arms({arm: each / scale for arm, each in errors.items()}, groups),
        **_test_controls(errors, groups),
    )


def wanted_changes(pairs: Pairs, rows: Array) -> Array:
    """Return what an adapter should add at these rows, in float64: Y less the untouched output."""
    return np.asarray(pairs.y[rows].astype(np.float64) - pairs.untouched[rows])


def squared_errors(weights: AdapterWeights, x: Array, changes: Array) -> Array:
    return np.asarray(((changes - weights.change(x.astype(np.float64))) ** 2).sum(axis=1))


def compare_arms(values: Mapping[AdapterArm, Array], groups: Array) -> list[ArmMean]:
    """Summarize each arm's value for every row. Means are over rows, and groups are resampled."""
    return [
        ArmMean(
            arm=arm,
            value=float(own.mean()),
            interval=_group_interval(own, groups),
            adapter_minus_arm=float((values["adapter"] - own).mean()),
            difference_interval=_group_interval(values["adapter"] - own, groups),
        )
        for arm, own in values.items()
    ]


def _group_interval(values: Array, groups: Array) -> Interval:
    # A group is resampled as its pull on the mean, so that a long one weighs as it does there.
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    mean = values.mean()
    return statistics.bootstrap_interval(mean + np.bincount(group, values - mean) / sizes.mean())


def _test_controls(losses: Mapping[AdapterArm, Array], groups: Array) -> dict[str, Any]:
    """Return `beats` and `wins`, from each arm's loss on every row."""
    gains = {arm: own - losses["adapter"] for arm, own in losses.items() if arm != "adapter"}
    rounding = _ROUNDING * abs(losses["untouched"]).mean()
    gains = {arm: np.where(abs(own) > rounding, own, 0) for arm, own in gains.items()}
    _, group = np.unique(groups, return_inverse=True)

    def is_significant(own: Array) -> bool:
        # By sign flips, since the bootstrap's interval is too narrow over a few groups.
        (p_value,) = statistics.sign_flip_p_values(np.bincount(group, own)[:, None])
        return bool(p_value <= SIGNIFICANCE)

    return {
        "beats": [arm for arm, own in gains.items() if is_significant(own)],
        "wins": {arm: int((own > 0).sum()) for arm, own in gains.items()},
    }


def _score_new_pairs(
    store: BaseStore, card: AdapterCard, arrays: AdapterArrays, pairs: Pairs
) -> HeldOutScores:
    datasets.require_pairs(pairs)
    site, weights = pairs.provenance.site, arrays.arms["adapter"]
    given, own = (
        (mounting.canonical_model_name(store, each.model), each.layer, each.module)
        for each in (site, card.site)
    )
    widths = (weights.down.shape[1], len(weights.up))
    if given != own or (pairs.x.shape[1], pairs.y.shape[1]) != widths:
        raise Incompatible(
            f"The pairs are {pairs.x.shape[1]:,} wide at {site}, and the adapter {widths[0]:,} "
            f"at {card.site}. Give pairs from its own place."
        )
    is_seen = np.isin(pairs.key, arrays.keys) | np.isin(pairs.group, arrays.groups)
    is_seen |= np.isin(datasets.prompt_keys(pairs), arrays.prompts)
    if is_seen.all():
        raise InvalidInput("The adapter was fitted on every one of these pairs. Give others.")
    return score_held_out(pairs, ~is_seen, arrays.arms)


def _prompt_samples(
    internals: ModelInternals, given: prompt_items.PromptItems, *, chat: bool
) -> list[_Sample]:
    samples = []
    seen_groups: dict[str, str] = {}
    for location, item in prompt_items.read_items(given).items():
        with prompt_items.errors_at(location):
            if item.target is None:
                raise InvalidInput("It has no `target`. Add the continuation that you want.")
            prompt = prompt_items.plain_prompt(item, chat=chat)
            tokens, prompt_length = internals.encode(prompt, item.target)
        group = prompt_items.group_label(item, prompt, seen_groups)
        samples.append(_Sample(location, tokens, prompt_length, prompt_length - 1, group, prompt))
    return samples


def _window_samples(internals: ModelInternals, given: prompt_items.Passages) -> list[_Sample]:
    """Cut passages into windows that overlap by a token, so all but the first are scored once."""
    samples, step = [], min(_WINDOW_TOKENS, internals.context_length) - 1
    for location, passage in prompt_items.read_passages(given).items():
        with prompt_items.errors_at(location):
            tokens, _ = internals.encode(passage, any_length=True)
        for start in range(0, len(tokens) - 1, step):
            # A residual adapter spares the first token, a sink, as it does in a prompt.
            samples.append(_Sample(location, tokens[start : start + step + 1], 1, 1, passage))
    if not samples:
        raise InvalidInput("No unrelated passage has two tokens. Give longer ones.")
    return samples


def _was_trained_on(sample: _Sample, arrays: AdapterArrays) -> bool:
    return (
        datasets.prompt_key(sample.prompt) in arrays.prompts
        or datasets.token_key(sample.tokens[: sample.first_scored]) in arrays.keys
    )


def _score_samples(
    internals: ModelInternals, card: AdapterCard, arrays: AdapterArrays, samples: Sequence[_Sample]
) -> Iterator[_ArmScores]:
    arms: list[AdapterArm] = ["untouched", *arrays.arms]
    scorer = internals.scorer([mounting.adapter_write(card, w) for w in arrays.arms.values()])
    for sample in samples:
        with prompt_items.errors_at(sample.location):
            scores = scorer.score(sample.tokens, sample.first_scored, sample.first_adapted)
        yield dict(zip(arms, scores, strict=True))


def _behavior_scores(samples: list[_Sample], scores: list[_ArmScores]) -> BehaviorScores:
    groups, arms = _group_keys(samples), scores[0].keys()
    logprob = {arm: np.array([each[arm].logprob.sum() for each in scores]) for arm in arms}
    success = {arm: np.array([each[arm].is_top.all() for each in scores], float) for arm in arms}
    return BehaviorScores(
        items=len(samples),
        groups=len(set(groups)),
        logprob=compare_arms(logprob, groups),
        success=compare_arms(success, groups),
        **_test_controls({arm: -each for arm, each in logprob.items()}, groups),
    )


def _unrelated_scores(samples: list[_Sample], scores: list[_ArmScores]) -> UnrelatedScores:
    groups = np.repeat(_group_keys(samples), [len(sample.tokens) - 1 for sample in samples])
    arms = scores[0].keys()
    loss = {arm: -np.concatenate([each[arm].logprob for each in scores]) for arm in arms}
    kl = {arm: np.concatenate([each[arm].kl for each in scores]) for arm in arms}
    return UnrelatedScores(
        passages=len(set(groups)),
        tokens=len(groups),
        # JSON has no infinity, which a ruined model's perplexity would round to.
        perplexity={arm: float(np.exp(min(each.mean(), 700))) for arm, each in loss.items()},
        loss=compare_arms(loss, groups),
        kl=compare_arms(kl, groups),
    )


def _group_keys(samples: list[_Sample]) -> Array:
    return np.array([datasets.text_key(sample.group) for sample in samples])


def _plot_arms(axes: "Axes", arms: list[ArmMean]) -> None:
    axes.axvline(arms[0].value, color="0.8", linewidth=0.8, zorder=0)
    for row, each in enumerate(arms):
        _, colour = _ARM_STYLES[each.arm]
        if each.interval:
            axes.hlines(row, *each.interval, color=colour, linewidth=1.5)
        axes.plot(each.value, row, "o", color=colour, markersize=4)
    axes.set_yticks(range(len(arms)), [_ARM_STYLES[each.arm][0] for each in arms])
    axes.tick_params(labelsize=8)
    axes.tick_params(axis="y", length=0)
    axes.locator_params(axis="x", nbins=4)
    axes.spines[["top", "right", "left"]].set_visible(False)
