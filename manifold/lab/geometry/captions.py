"""Sentences that a figure and a terminal share."""

from collections.abc import Sequence
from itertools import takewhile
from statistics import fmean, geometric_mean

from manifold.lab.geometry.records import (
    Dimension,
    Divergence,
    Lens,
    LensCell,
    LensToken,
    SpaceHealth,
    StudyProtocol,
    Trajectories,
)
from manifold.schemas.states import Space
from manifold.validation import counted

SPACES = "In a token, · is a space."


def space(found: Trajectories | Dimension | SpaceHealth) -> str:
    return str(Space(found.model, found.layer, found.site))


def mean(found: Divergence) -> str:
    if ratios := [layer.ratio for layer in found.layers if layer.ratio]:
        layers = counted(len(ratios), "layer")
        return f"The ratio's geometric mean over {layers} is {geometric_mean(ratios):.3g}."
    distance = fmean(layer.distance for layer in found.layers)
    return f"The mean distance over {counted(len(found.layers), 'layer')} is {distance:.3g}."


def bands(found: Divergence) -> str:
    if not any(layer.simultaneous_interval for layer in found.layers):
        return "The ratio has no intervals, so no band can be found."
    listed = [
        f"{band.direction} 1 at "
        + (
            f"layers {band.first} to {band.last}"
            if band.last > band.first
            else f"layer {band.last}"
        )
        + f" ({band.ratio:.3g})"
        for band in found.bands
    ]
    if not listed:
        return "At 95% over all layers at once, the ratio is nowhere shown to depart from 1."
    return f"At 95% over all layers at once, the ratio is {'; '.join(listed)}."


def draws(found: Divergence) -> str:
    pairing = "paired by their text" if found.paired else "unpaired (no stored turns match)"
    return (
        f"Intervals are at 95% for each layer, from {found.draws:,} draws of the {found.unit}s"
        f"{f', {pairing}' if found.against else ''}."
        f"{'' if found.tied else ' Not every layer is known to have the same prompts.'}"
    )


def basins(found: Trajectories) -> list[str]:
    verdict = counted(len(found.basins), "basin") if found.basins else "No basins shown"
    tests = {verdict: found.separation, "Named groups": found.group_separation}
    return [
        f"{title}: separation {test.between:.2f} in the full space, "
        f"null {test.null_mean:.2f}, p = {test.p:.3f}"
        for title, test in tests.items()
        if test
    ]


def lens_rows(found: Lens) -> list[tuple[int, list[LensCell | None]]]:
    """Each layer with its cell of each variant, which a variant may lack."""
    columns = [{cell.layer: cell for cell in variant.layers} for variant in found.variants]
    layers = sorted({layer for column in columns for layer in column})
    return [(layer, [column.get(layer) for column in columns]) for layer in layers]


def token(candidate: LensToken) -> str:
    """With its spaces and line ends made visible."""
    return repr(candidate.text)[1:-1].replace(" ", "·") or f"#{candidate.id}"


def protocol(asked: StudyProtocol) -> str:
    variants = counted(sum(map(len, asked.stems)), "variant")
    wrapping = f"as {asked.template!r}{' in a chat' if asked.chat else ''}"
    replies = (
        f"Replies of up to {asked.max_tokens} tokens, at temperature {asked.temperature:g} and "
        f"top-p {asked.top_p:g}, with seed {asked.seed}."
    )
    read = f"{variants} of {counted(len(asked.stems), 'stem')}, {wrapping}."
    return f"{read} {replies}" if asked.max_tokens else read


def strip_common_words(labels: Sequence[str]) -> list[str]:
    """Without the words that all the labels share at their start and their end."""
    words = [label.split(" ") for label in labels]
    if len(set(labels)) < 2 or max(map(len, labels)) <= 32:
        return list(labels)
    spare = min(map(len, words)) - 1
    start = min(_shared(words), spare)
    end = min(_shared([each[::-1] for each in words]), spare - start)
    kept = (" ".join(each[start : len(each) - end]) for each in words)
    return [f"{'…' if start else ''}{text}{'…' if end else ''}" for text in kept]


def _shared(words: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda place: len(set(place)) == 1, zip(*words, strict=False))))


def shorten(text: str, most: int = 60) -> str:
    """Short, and without the characters that XML cannot hold."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return shown if len(shown) <= most else f"{shown[: most // 2]}…{shown[1 - most // 2 :]}"
