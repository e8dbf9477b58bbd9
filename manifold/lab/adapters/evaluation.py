"""What an adapter does to held-out pairs, to the wanted behaviour, and to unrelated text."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from manifold import validation
from manifold.engines.protocol import Prompt
from manifold.engines.torch import TorchEngine
from manifold.errors import Incompatible, InvalidInput
from manifold.lab.adapters import datasets, judging, keeping, prompt_items, teaching
from manifold.lab.adapters.records import AdapterEvaluation, BehaviorScores, Pairs, UnrelatedScores
from manifold.runs import mounting
from manifold.schemas.adapters import AdapterArm, AdapterCard, HeldOutScores
from manifold.schemas.tensors import Array
from manifold.store import Store

if TYPE_CHECKING:
    from manifold.engines.protocol import TokenScores
    from manifold.engines.torch.decoder import Decoder

_WINDOW = 512
"""Tokens of a passage that are read together. Their logits are all in memory at once."""

_OTHER_FORM = {
    True: "It was fitted on chats, and is tested on plain text. Add --chat to test it as fitted.",
    False: "It was fitted on plain text, and is tested on chats. Give text, without --chat.",
}


class _Text(NamedTuple):
    where: str
    tokens: list[int]
    start: int
    """The first token that is scored."""
    zero: int
    """The first at which a residual adapter acts."""
    group: str
    prompt: Prompt = ""


def evaluate(
    store: Store,
    adapter: keeping.Which,
    engine: TorchEngine | None = None,
    *,
    pairs: Pairs | None = None,
    behavior: prompt_items.Items | None = None,
    unrelated: prompt_items.File | Iterable[str] | None = None,
    chat: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> AdapterEvaluation:
    """The adapter beside the untouched model, a constant offset, and a fit to shuffled pairs.

    Without `pairs`, the held-out figures are those of the fit. `behavior` has prompts with their
    `target`, and `unrelated` has passages; both need the engine. Nothing is stored.
    """
    card, kept = keeping.load(store, adapter)
    held_out = card.held_out if pairs is None else _on_pairs(store, card, kept, pairs)
    warnings = list(card.warnings if pairs is None else judging.doubts(held_out))
    if behavior is None and unrelated is None:
        return AdapterEvaluation(adapter=card, held_out=held_out, warnings=warnings)

    decoder = teaching.decoder_of(engine)
    mounting.require_fitted_for(store, decoder.card, card)
    asked = [] if behavior is None else _questions(decoder, behavior, chat)
    fresh = [text for text in asked if not _was_taught(text, kept)]
    if asked and not fresh:
        raise InvalidInput("The adapter was fitted on every one of these prompts. Give others.")
    if card.chat is not None and any(isinstance(t.prompt, str) == card.chat for t in fresh):
        warnings.append(_OTHER_FORM[card.chat])
    if seen := len(asked) - len(fresh):
        warnings.append(f"Left out: {validation.counted(seen, 'prompt')} that it was fitted on.")
    windows = [] if unrelated is None else _windows(decoder, unrelated)

    scored = []
    for each in _scored(decoder, card, kept, fresh + windows):
        scored.append(each)
        if progress:
            progress(len(scored), len(fresh) + len(windows))
    return AdapterEvaluation(
        adapter=card,
        held_out=held_out,
        behavior=_behavior(fresh, scored[: len(fresh)]) if fresh else None,
        unrelated=_unrelated(windows, scored[len(fresh) :]) if windows else None,
        warnings=warnings,
    )


def _on_pairs(store: Store, card: AdapterCard, kept: keeping.Kept, pairs: Pairs) -> HeldOutScores:
    theirs, weights = datasets.checked(pairs).provenance.site, kept.arms["adapter"]
    places = [
        (mounting.canonical_model_name(store, s.model), s.layer, s.module)
        for s in (theirs, card.site)
    ]
    widths = (weights.down.shape[1], len(weights.up))
    if places[0] != places[1] or (pairs.x.shape[1], pairs.y.shape[1]) != widths:
        raise Incompatible(
            f"The pairs are {pairs.x.shape[1]:,} wide at {theirs}, and the adapter {widths[0]:,} "
            f"at {card.site}. Give pairs from its own place."
        )
    is_known = np.isin(pairs.key, kept.keys) | np.isin(pairs.group, kept.groups)
    if not (is_new := ~(is_known | np.isin(datasets.prompt_numbers(pairs), kept.prompts))).any():
        raise InvalidInput("The adapter was fitted on every one of these pairs. Give others.")
    return judging.held_out(pairs, is_new, kept.arms)


def _was_taught(text: _Text, kept: keeping.Kept) -> bool:
    is_same = datasets.prompt_number(text.prompt) in kept.prompts
    return is_same or teaching.key_of(text.tokens[: text.start]) in kept.keys


def _questions(decoder: "Decoder", given: prompt_items.Items, chat: bool) -> list[_Text]:
    from manifold.engines.torch import teacher_forcing

    texts = []
    groups: dict[str, str] = {}
    for where, item in prompt_items.read_items(given).items():
        with prompt_items.at(where):
            if item.target is None:
                raise InvalidInput("It has no `target`. Add the continuation that you want.")
            prompt = prompt_items.plain(item, chat)
            tokens, start = teacher_forcing.encode(decoder, prompt, item.target)
        group = prompt_items.group_of(item, prompt, groups)
        texts.append(_Text(where, tokens, start, start - 1, group, prompt))
    return texts


def _windows(decoder: "Decoder", given: prompt_items.File | Iterable[str]) -> list[_Text]:
    """They overlap by a token, so each token but a passage's first is scored once."""
    from manifold.engines.torch import teacher_forcing

    texts, step = [], min(_WINDOW, decoder.context) - 1
    for where, passage in prompt_items.read_passages(given).items():
        with prompt_items.at(where):
            tokens, _ = teacher_forcing.encode(decoder, passage, any_length=True)
        starts = range(0, len(tokens) - 1, step)
        # A residual adapter spares the first token, a sink, as it does in a prompt.
        texts += [_Text(where, tokens[at : at + step + 1], 1, 1, passage) for at in starts]
    if not texts:
        raise InvalidInput("No unrelated passage has two tokens. Give longer ones.")
    return texts


def _scored(
    decoder: "Decoder", card: AdapterCard, kept: keeping.Kept, texts: Sequence[_Text]
) -> Iterable[dict[AdapterArm, "TokenScores"]]:
    from manifold.engines.torch import adapter_hooks, teacher_forcing

    arms: list[AdapterArm] = ["untouched", *kept.arms]
    fitted = [
        adapter_hooks.DeviceAdapter.of(mounting.adapter_write(card, w), decoder)
        for w in kept.arms.values()
    ]
    for text in texts:
        with prompt_items.at(text.where):
            scores = list(
                teacher_forcing.scores(decoder, text.tokens, text.start, fitted, text.zero)
            )
        yield dict(zip(arms, scores, strict=True))


def _behavior(texts: list[_Text], scored: list[dict[AdapterArm, "TokenScores"]]) -> BehaviorScores:
    groups, arms = _groups(texts), scored[0].keys()
    logprob = {arm: np.array([each[arm].logprob.sum() for each in scored]) for arm in arms}
    success = {arm: np.array([each[arm].is_top.all() for each in scored], float) for arm in arms}
    return BehaviorScores(
        items=len(texts),
        groups=len(set(groups)),
        logprob=judging.compare(logprob, groups),
        success=judging.compare(success, groups),
    )


def _unrelated(
    texts: list[_Text], scored: list[dict[AdapterArm, "TokenScores"]]
) -> UnrelatedScores:
    groups, arms = np.repeat(_groups(texts), [len(t.tokens) - 1 for t in texts]), scored[0].keys()
    loss = {arm: -np.concatenate([each[arm].logprob for each in scored]) for arm in arms}
    kl = {arm: np.concatenate([each[arm].kl for each in scored]) for arm in arms}
    return UnrelatedScores(
        passages=len(set(groups)),
        tokens=len(groups),
        # JSON has no infinity, which a ruined model's would round to.
        perplexity={arm: float(np.exp(min(each.mean(), 700))) for arm, each in loss.items()},
        loss=judging.compare(loss, groups),
        kl=judging.compare(kl, groups),
    )


def _groups(texts: list[_Text]) -> Array:
    return np.array([datasets.number(text.group) for text in texts])
