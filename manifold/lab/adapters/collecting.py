"""Collect pairs: by running prompts with and without a context, or from stored States."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from manifold import limits, validation
from manifold.backend import LocalBackend
from manifold.engines.protocol import Engine, ModelInternals, Prompt
from manifold.errors import Incompatible, InvalidInput, NotFound, TooLarge
from manifold.lab import splits
from manifold.lab.adapters import datasets, prompt_items
from manifold.lab.adapters.records import ChosenPairs, Pairs, PairsProvenance
from manifold.lab.pairs import StatePair, in_order, original_capture
from manifold.operations import Selection, operation
from manifold.schemas import tensors
from manifold.schemas.adapters import AdapterSite
from manifold.schemas.base import Label, Layer, validated
from manifold.schemas.exchanges import ASSISTANT, REASONING
from manifold.schemas.lineage import edge_kinds
from manifold.schemas.literals import EdgeKind
from manifold.schemas.states import Refs, Space, State, ref_list
from manifold.schemas.tensors import Array
from manifold.schemas.where import Where
from manifold.storage import Storage, refs
from manifold.store import BaseStore


class _SourceRows(NamedTuple):
    """The pairs that come from one prompt, or from one pair of States."""

    x: Array
    y: Array
    untouched: Array
    group: str
    keys: Sequence[int]


class _TokenizedPrompts(NamedTuple):
    plain: list[int]
    teacher: list[int]
    paired: int
    """How many tokens at the end of both make pairs."""


def pairs_from_prompts(
    engine: Engine,
    prompts: prompt_items.PromptItems,
    *,
    context: Prompt | None = None,
    layer: int | None = None,
    module: str | None = None,
    chat: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Pairs:
    """Run each prompt plainly for X, and after a context for Y. Nothing is stored.

    Give either `layer` or `module`. Pairs are taken on the tokens that both runs end with.

    Args:
        engine: An engine that gives access to its model, such as a `TorchEngine`.
        prompts: A file of JSON Lines or with a prompt a line, or a list of such. A record has a
            `prompt`, and optionally a `target` that is read after it in both runs, a `context` of
            its own, and a `group`. The target is tokenized on its own, so give it any leading
            space.
        context: What only the teacher sees, as text or messages, for prompts without their own.
            Text goes right before a text prompt, and joins a chat's system message.
        layer: Take the residuals after this block, from the last prompt token on.
        module: Take this projection's input as X and its output as Y, at every shared token.
        chat: Send each text prompt as a user's message.
        progress: Called with (prompts done, total) after each prompt.

    Returns:
        The pairs, without those on attention sinks, for `fit`.

    Raises:
        InvalidInput: A record is malformed, has no context, or shares no last token with its
            teacher. The message gives its line.
        Incompatible: The engine gives no access to its model, or the place cannot be hooked.
        NotFound: The model has no such module.
        TooLarge: A prompt exceeds the model's context, or the pairs would not fit in a file.
    """
    internals = datasets.require_internals(engine)
    point, site = datasets.find_site(internals, layer, module)
    provenance = validated(
        PairsProvenance,
        site=site,
        loaded_from=internals.loaded_from,
        multimodal=internals.is_multimodal,
        fingerprint=internals.fingerprint(),
        made_from="prompts",
        sources=[],
        context=context,
    )
    seen_groups: dict[str, str] = {}
    runs, sources = [], []
    for location, item in prompt_items.read_items(prompts).items():
        with prompt_items.errors_at(location):
            plain = prompt_items.plain_prompt(item, chat=chat)
            teacher = prompt_items.with_context(plain, item.context or provenance.context)
            tokens = _tokenize(internals, plain, teacher, item.target, is_residual=module is None)
        runs.append((location, tokens, prompt_items.group_label(item, plain, seen_groups)))
        sources.append(item.model_dump(exclude_none=True) | {"prompt": plain})
    rows = sum(tokens.paired for _, tokens, _ in runs)
    _require_fits_in_file(rows * (point.widths[0] + 2 * point.widths[1]))

    parts = []
    for location, tokens, group in runs:
        with prompt_items.errors_at(location):
            x, untouched = point.activations(tokens.plain)
            _, y = point.activations(tokens.teacher)
        x, y, untouched = (each[-tokens.paired :].copy() for each in (x, y, untouched))
        ends = range(len(tokens.plain) - tokens.paired + 1, len(tokens.plain) + 1)
        keys = [datasets.token_key(tokens.plain[:end]) for end in ends]
        parts.append(_SourceRows(x, y, untouched, group, keys))
        if progress:
            progress(len(parts), len(runs))
    return _concatenate(parts, provenance.model_copy(update={"sources": sources}))


def pairs_from_lineage(
    store: BaseStore, model: str, layer: int, kinds: str | Iterable[str] = "mount"
) -> Pairs:
    """Take X from the parent and Y from the child of each edge within one layer of one model.

    A `mount` edge counts only with its verified receipt. No edge counts if either end ran under a
    mount that is not verified.

    Args:
        store: A local or a remote store.
        model: The model's name or alias.
        layer: The layer of the residual stream that both ends must be in.
        kinds: The kind of edge to follow, or several.

    Returns:
        The pairs, for `fit`. `provenance.left_out` counts those that were dropped, by reason.

    Raises:
        NotFound: The store has no such model, or no edge that counts.
        InvalidInput: A kind is unknown, or every pair has an end under an unverified mount.
        TooLarge: The pairs would not fit in a file.
    """
    wanted, layer = edge_kinds(kinds), validation.layer_number(layer)
    model = validation.label(model, "The model")
    return _read_rows(store.backend.call(pair_by_lineage, model, layer, wanted))


def pairs_from_selections(store: BaseStore, x: Refs, y: Refs, *, where: Where = None) -> Pairs:
    """Pair the first State of `x` with the first of `y`, and so on.

    Two traces pair on the tokens that both end with. Any other trace stands for its last row.

    Args:
        store: A local or a remote store.
        x: What the model has, as refs or patterns. All must be residuals of one space.
        y: What each should become: as many States of the same space.
        where: On both sides, use only States whose metadata fits, as for `store.search`.

    Returns:
        The pairs, for `fit`. `provenance.left_out` counts those that were dropped, by reason.

    Raises:
        InvalidInput: The selections are empty or differ in length, or every pair has a State that
            ran under an unverified mount.
        Incompatible: The States are of several spaces, or were taken after the final norm.
        NotFound: A ref or pattern matches nothing.
        TooLarge: The pairs would not fit in a file.
    """
    return _read_rows(store.backend.call(pair_selections, ref_list(x), ref_list(y), where))


@operation("GET", "/v1/pairs/lineage", "lab", queue="analyses")
def pair_by_lineage(
    local: LocalBackend, model: Label, layer: Layer, kinds: list[EdgeKind]
) -> ChosenPairs:
    """Pair the ends of a layer's edges, for a client that reads their rows to fit an adapter."""
    storage = local.storage
    left_out, pairs = Counter[str](), []
    with storage.read():
        model_row = storage.models.get(model)
        space = Space(model_row.name, layer)
        space_row = storage.models.space(model_row, layer, space.site)
        ids = storage.states.pool_of(space_row.key) if space_row else []
        states = {state.id: state for state in storage.states.by_ids(ids)}
        edges = sorted((e.child, e.parent, e.kind) for e in storage.edges.out_of(ids) if not e.gap)
        for child, parent, kind in edges:
            if kind not in kinds or child not in states:
                continue
            pair = StatePair(states[parent], states[child])
            if kind == "mount" and not _has_verified_receipt(storage, pair):
                left_out["with no verified receipt in this store"] += 1
            else:
                pairs.append(pair)
    if not pairs:
        raise NotFound(
            f"No {' or '.join(kinds)} edge that counts has both ends in {space}. Capture the "
            "children at their source's layer, or name other kinds of edge."
        )
    site = AdapterSite(model=space.model, layer=layer, module=None)
    provenance = PairsProvenance(site=site, made_from="lineage", sources=[], left_out=left_out)
    return _choose(storage, pairs, provenance)


@operation("POST", "/v1/pairs/selections", "lab", json=True, read_only=True, queue="analyses")
def pair_selections(
    local: LocalBackend, x: Selection, y: Selection, where: Where = None
) -> ChosenPairs:
    """Pair two selections in order, for a client that reads their rows to fit an adapter."""
    storage = local.storage
    with storage.read():
        sources, targets = (
            storage.states.by_ids(refs.select_ids(storage, terms, where)) for terms in (x, y)
        )
    if not (pairs := in_order(sources, targets).pairs):
        raise InvalidInput("The selections are empty. Name some States.")
    first = pairs[0].source
    for state in (state for pair in pairs for state in pair.states):
        if state.space != first.space:
            raise Incompatible(
                f"{first} is of {first.space}, and {state} of {state.space}. An adapter stays in "
                f"one space, so narrow the selections, as with @{first.layer}."
            )
    if first.site != "residual":
        raise Incompatible(
            f"{first} was taken after the final norm, where nothing mounts. Select residuals."
        )
    site = AdapterSite(model=first.model, layer=first.layer, module=None)
    provenance = PairsProvenance(site=site, made_from="selections", sources=[])
    return _choose(storage, pairs, provenance)


def _tokenize(
    internals: ModelInternals,
    plain: Prompt,
    teacher: Prompt,
    target: str | None,
    *,
    is_residual: bool,
) -> _TokenizedPrompts:
    plain_tokens, prompt_length = internals.encode(plain, target)
    teacher_tokens, _ = internals.encode(teacher, target)
    # A text's first token is an attention sink, and the teacher's copy of it is not.
    first = max(prompt_length - 1, 1) if is_residual else 1
    paired = min(_common_suffix(plain_tokens, teacher_tokens), len(plain_tokens) - first)
    if paired < 1:
        raise InvalidInput(
            "With and without the context it has no last token in common, but for its first. "
            "Lengthen the prompt, add a target, or end the context with a line break."
        )
    return _TokenizedPrompts(plain_tokens, teacher_tokens, paired)


def _choose(storage: Storage, given: list[StatePair], provenance: PairsProvenance) -> ChosenPairs:
    """Drop unverified and repeated pairs, and group the rest."""
    with storage.read():
        if not (verified := [pair for pair in given if _has_only_verified_mounts(storage, pair)]):
            raise InvalidInput(
                "Every pair has a State that ran under an unverified mount. Run them again."
            )
        # Only the grouping is wanted here. Nothing is held out before the fit.
        split = splits.split(storage, verified, (), min_pairs=0, min_groups=0)
        sources = [_source(storage, pair) for pair in split.training.pairs]
    pairs, groups = split.training.pairs, split.training.groups
    labels: dict[int, str] = {}  # A group's label is the lowest id among its sources.
    for pair, group in zip(pairs, groups, strict=True):
        labels[group] = min(labels.get(group, pair.source.id), pair.source.id)
    dropped = {
        "under an unverified mount": len(given) - len(verified),
        "that repeat another": len(verified) - len(pairs),
    }
    update = {
        "sources": sources,
        "left_out": provenance.left_out | {why: count for why, count in dropped.items() if count},
        "warnings": split.leakage_warnings,
    }
    return ChosenPairs(
        pairs=[(*pair.states, labels[group]) for pair, group in zip(pairs, groups, strict=True)],
        provenance=provenance.model_copy(update=update),
    )


def _read_rows(chosen: ChosenPairs) -> Pairs:
    parts, values = [], 0
    for source, target, group in chosen.pairs:
        rows = _paired_row_count(source, target)
        x, y = (datasets.as_float32(state.tensor[-rows:]).copy() for state in (source, target))
        _require_fits_in_file(values := values + 2 * x.size)
        parts.append(_SourceRows(x, y, x, group, datasets.row_keys(x)))
    return _concatenate(parts, chosen.provenance)


def _source(storage: Storage, pair: StatePair) -> dict[str, object]:
    """Describe a pair by its States and a hash of X's prompt, whose words stay in the store."""
    source: dict[str, object] = {"x": pair.source.id, "y": pair.target.id}
    turns = storage.turns.of_state(original_capture(storage, pair.source).id)
    if prompt := [turn.text for turn in turns if turn.speaker not in (ASSISTANT, REASONING)]:
        source["prompt_key"] = datasets.prompt_key(prompt)
    return source


def _has_verified_receipt(storage: Storage, pair: StatePair) -> bool:
    receipts = storage.receipts.for_request(pair.target.request_id)
    return any(receipt.verified and receipt.source == pair.source.id for receipt in receipts)


def _has_only_verified_mounts(storage: Storage, pair: StatePair) -> bool:
    return all(
        receipt.verified
        for state in pair.states
        for receipt in storage.receipts.for_request(state.request_id)
    )


def _paired_row_count(source: State, target: State) -> int:
    """Count the tokens that both traces end with. Without any, each stands for its last row."""
    if source.token_ids is None or target.token_ids is None:
        return 1
    return max(_common_suffix(source.token_ids.tolist(), target.token_ids.tolist()), 1)


def _common_suffix(left: list[int], right: list[int]) -> int:
    """Count the tokens that both end with."""
    backwards = zip(reversed(left), reversed(right), strict=False)
    return next((n for n, (a, b) in enumerate(backwards) if a != b), min(len(left), len(right)))


def _require_fits_in_file(float32_values: int) -> None:
    if float32_values * 4 > limits.FILE_BYTES:
        raise TooLarge(f"The pairs would take over {limits.FILE_BYTES:,} bytes. Collect fewer.")


def _concatenate(parts: Sequence[_SourceRows], provenance: PairsProvenance) -> Pairs:
    """Join the sources' rows, without attention sinks: each would outweigh a hundred other rows."""

    def stack(arrays: Iterable[Array]) -> Array:
        return np.concatenate([datasets.as_float32(each) for each in arrays])

    at_module, sizes = bool(provenance.site.module), [len(part.x) for part in parts]
    x, y = stack(part.x for part in parts), stack(part.y for part in parts)
    untouched = stack(part.untouched for part in parts) if at_module else x
    is_sink = tensors.are_outsized(tensors.row_norms(y))
    is_sink |= tensors.are_outsized(tensors.row_norms(untouched))
    if sinks := int(is_sink.sum()):
        left_out = provenance.left_out | {"on an attention sink": sinks}
        provenance = provenance.model_copy(update={"left_out": left_out})
    kept = ~is_sink
    x = x[kept]
    return Pairs(
        x=x,
        y=y[kept],
        untouched=untouched[kept] if at_module else x,
        group=np.repeat([datasets.text_key(part.group) for part in parts], sizes)[kept],
        key=np.concatenate([np.array(part.keys, np.int64) for part in parts])[kept],
        source=np.repeat(np.arange(len(parts)), sizes)[kept],
        provenance=provenance,
    )
