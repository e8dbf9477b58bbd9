"""What each geometry result shows, in the sentences that the terminal, pages and figures print.

They are worked out from a result's own fields, so a stored study gets today's wording.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from manifold.schemas.findings import Finding, format_p, not_shown, shown, untestable
from manifold.validation import counted, format_ranges

if TYPE_CHECKING:
    from manifold.lab.geometry import records

LEVEL = 0.05
MIN_UNITS, MIN_UNITS_PER_STEM = 5, 3
"""The prompts or conversations that an interval needs."""
MIN_TRACES = 4
"""Enough for two basins of two traces."""
TOO_FEW_TRACES = f"A test for basins needs {MIN_TRACES} different traces."
OUTLIER_RATIO = 6
"""A dimension is an outlier above this many times the median dimension's size."""

_READS_LOW = 10
"""Above about this, an intrinsic dimension is clearly underestimated."""
_FEW_TO_CENTRE = 20
_DIFFERS = "the ratio differs from 1"
_BASINS = "the traces fall into basins"
_GROUPS = "the named groups differ"


class Description(NamedTuple):
    findings: list[Finding]
    caveats: list[str]
    glossary: dict[str, str]


def too_few_units(unit: str) -> str:
    """Say what an interval needs, where `unit` is `prompt` or `conversation`."""
    why = " The States of one conversation are not independent." if unit == "conversation" else ""
    return f"An interval needs {MIN_UNITS} {unit}s, and {MIN_UNITS_PER_STEM} in each stem.{why}"


def divergence(result: "records.Divergence") -> Description:
    """Say at which layers the ratio is shown to differ from 1. One model alone has no test."""
    glossary = {
        "distance": "The mean cosine distance over all pairs of States within a stem.",
        "interval": f"95% for that layer alone, from {result.draws:,} draws of the {result.unit}s.",
    }
    unbounded = defaultdict(list)
    for each in result.layers:
        if not (each.simultaneous_interval if result.against else each.interval):
            unbounded[_why_no_interval(result, each)].append(each.layer)
    caveats = []
    if not result.tied and len(result.layers) > 1:
        caveats.append(
            "Not every layer is known to have the same prompts, so layers may differ by their "
            "prompts alone."
        )
    if not result.against:
        gaps = [f"There is no interval at {_layers(at)}. {why}" for why, at in unbounded.items()]
        return Description([], [*gaps, *caveats], glossary)
    if not result.paired:
        caveats.append(
            "The prompts are unpaired: no stored turns show that both models read the same ones, "
            "so the ratio may show the prompts and not the models."
        )
    pairing = ", paired by their text" if result.paired else ""
    glossary |= {
        "against": "The other model's distance.",
        "ratio": "The first distance over the other. Above 1, its prompts lie further apart.",
        "ratio interval": f"95% for the ratio at that layer alone{pairing}.",
        "joint interval": "95% for the ratio at all layers at once. The findings rest on this one.",
    }
    untested = [
        untestable("ratio", f"{_DIFFERS} at {_layers(at)}", why) for why, at in unbounded.items()
    ]
    return Description([*_ratio_findings(result), *untested], caveats, glossary)


def _ratio_findings(result: "records.Divergence") -> Iterator[Finding]:
    tested = {each.layer: ends for each in result.layers if (ends := each.simultaneous_interval)}
    level = "At 95%" if len(tested) == 1 else f"At 95% over {len(tested):,} layers at once"
    for band in result.bands:
        # A band may span layers that were not measured.
        layers = [layer for layer in tested if band.first <= layer <= band.last]
        low, high = _span([tested.pop(layer) for layer in layers])
        claim = f"the ratio is {band.direction} 1 at {_layers(layers)}"
        reason = f"It averages {band.ratio:.3g} there. {level}, it lies from {low} to {high}."
        yield shown("ratio", claim, reason)
    if tested:
        low, high = _span(list(tested.values()))
        reason = f"{level}, it may be anywhere from {low} to {high} there."
        yield not_shown("ratio", f"{_DIFFERS} at {_layers(list(tested))}", reason)


def _span(intervals: Sequence[tuple[float, float]]) -> Iterator[str]:
    """Format the outer ends of some intervals, with enough digits to tell each from 1."""
    for end in (min(low for low, _ in intervals), max(high for _, high in intervals)):
        yield next((text for n in range(3, 9) if (text := f"{end:.{n}g}") != "1"), "1")


def _why_no_interval(result: "records.Divergence", layer: "records.LayerDivergence") -> str:
    if result.against and layer.against_distance is None:
        return "The other model has no pair of States there. Capture the same prompts under both."
    if 0 in (layer.distance, layer.against_distance):
        return (
            "A model's States all point the same way there, so its distance is 0. Use prompts that "
            "differ at the captured token."
        )
    too_few, units = too_few_units(result.unit), f"{result.unit}s"
    fewest = min(layer.states, layer.against_states or layer.states)
    if fewest < MIN_UNITS and result.unit == "prompt":
        return f"{too_few} There are {fewest}: capture more."
    lopsided = f"one {result.unit} carries nearly all the distance. Add {units} that differ."
    if too_few in result.warnings and (result.stems > 1 or result.unit != "prompt"):
        return f"{too_few} Either there are fewer, or {lopsided}"
    return f"Resampling cannot bound it, as {lopsided}"


def trajectories(result: "records.Trajectories") -> Description:
    """Say whether the traces fall into basins, and whether any named groups differ."""
    findings, caveats = [_basins(result)], _sinks(result.sinks)
    if any(curve.group for curve in result.curves):
        findings.append(_groups(result.group_separation))
    if result.basins:
        caveats.append("A basin is no attractor: a difference in topic or length can make one.")
    share = f" shows {sum(result.explained):.0%} of the variance, and" if result.explained else ""
    glossary = {
        "basin": "A cluster of the traces' centres, which are their mean rows, in the full space.",
        "plane": f"The projection{share} decides nothing: it can invent clusters, or hide them.",
    }
    return Description(findings, caveats, glossary)


def basins_at_any_layer(layers: Sequence["records.Trajectories"]) -> Finding:
    """Say whether a study's replies fall into basins, allowing for the number of layers tried."""
    if not layers:
        return untestable("basins", _BASINS, "No replies were generated. Set max_tokens above 0.")
    p_values = {each.layer: each.separation.p for each in layers if each.separation}
    if len(layers) == 1 or not p_values:
        return _basins(layers[0])
    level, tried = LEVEL / len(p_values), f"With {counted(len(p_values), 'layer')} tried"
    if level < 1 / (layers[0].draws + 1):
        reason = f"{tried}, no p can be small enough. Give fewer trace layers."
        return untestable("basins", _BASINS, reason)
    reason = f"{tried}, one needs p ≤ {level:.2g}."
    if passed := [each.layer for each in layers if each.basins and p_values[each.layer] <= level]:
        return shown("basins", f"{_BASINS} at {_layers(passed)}", reason)
    if alone := [each.layer for each in layers if each.basins]:
        reason += f" The basins at {_layers(alone)} do not reach that, and may be chance."
    return not_shown("basins", _BASINS, f"{reason} That is no refutation.")


def _basins(result: "records.Trajectories") -> Finding:
    if (test := result.separation) is None:
        count = len(result.curves)
        has = f"This has {count}" if count < MIN_TRACES else f"These {count:,} repeat each other"
        return untestable("basins", _BASINS, f"{TOO_FEW_TRACES} {has}: capture more.")
    if result.basins:
        claim = f"the traces fall into {len(result.basins)} basins"
        return shown("basins", claim, f"The split {_separates(test)}.")
    reason = f"The best split {_separates(test)}. More traces might show some."
    return not_shown("basins", _BASINS, reason)


def _groups(test: "records.ClusterSeparation | None") -> Finding:
    cure = "Four different traces in each group are enough."
    if test is None:
        return untestable("groups", _GROUPS, f"A group holds only copies of one trace. {cure}")
    # Swapping groups of one size gives the same partition, which ties with the true one.
    ties = math.prod(map(math.factorial, [*test.sizes, *Counter(test.sizes).values()]))
    if (least := ties / math.factorial(sum(test.sizes))) > LEVEL:
        sizes = " and ".join(map(str, test.sizes))
        reason = f"With {sizes} different traces, p cannot fall below {least:.2g}. {cure}"
        return untestable("groups", _GROUPS, reason)
    reason = f"Their split {_separates(test)}."
    if test.p <= LEVEL:
        return shown("groups", _GROUPS, reason)
    return not_shown("groups", _GROUPS, f"{reason} More traces might show that they do.")


def _separates(test: "records.ClusterSeparation") -> str:
    return (
        f"explains {test.between:.1%} of the variance of the traces' centres, where chance gives "
        f"{test.null_mean:.1%} ({format_p(test.p, LEVEL)})"
    )


def dimension(result: "records.Dimension") -> Description:
    """Say how far the estimate can be trusted. It has no test, so nothing is ever shown."""
    distinct, median = len(result.points) - result.duplicates, result.distribution.median
    findings = []
    if result.k >= distinct - 1:
        reason = (
            f"With {distinct} distinct points and k = {result.k}, each one's neighbours are all "
            "the others. It takes several times k points: add States, or take the rows of traces."
        )
        findings.append(
            untestable("dimension", "few dimensions are in use near each point", reason)
        )
    caveats = [
        f"The median of {median:.1f} is an estimate, with no test. Above about {_READS_LOW} it "
        "reads low, so compare spaces only at the same k and number of points.",
        *_sinks(result.sinks),
    ]
    if ties := distinct - result.distribution.count:
        caveats.append(f"Left out {counted(ties, 'point')} whose neighbours are equally far away.")
    glossary = {
        "dimension": "How many dimensions are in use near a point, by maximum likelihood.",
        "k": "How many of a point's nearest neighbours its estimate uses.",
    }
    return Description(findings, caveats, glossary)


def health(result: "records.SpaceHealth") -> Description:
    """Say what is odd about a space. These are counts, which show an absence as well."""
    usable = result.states - result.flagged
    distinct = usable - result.duplicates

    def count(topic: str, found: int, among: int, oddity: str) -> Finding:
        return shown(topic, _so_many(found, f"the {counted(among, 'State')} examined", oddity))

    def compare(topic: str, found: int, oddity: str) -> Finding:
        if usable < 2:
            return untestable(topic, f"any State is {oddity}", _needs_two("usable", usable))
        return count(topic, found, usable, oddity)

    findings = [
        _outliers(result, distinct),
        compare("large", result.large, "over ten times the median norm"),
        compare("duplicates", result.duplicates, "the same as an earlier one"),
        count("flagged", result.flagged, result.states, "zero or overflowing"),
    ]
    caveats = []
    if distinct < 2:
        caveats.append(f"There is no centred cosine. {_needs_two('different', distinct)}")
    elif distinct < _FEW_TO_CENTRE:
        caveats.append(
            f"Taking the mean off only {distinct} different States itself pushes their centred "
            f"cosines to about {-1 / (distinct - 1):.2f}."
        )
    glossary = {
        "norm": "The length of a State's vector. A trace counts as the mean of its rows.",
        "cosine": "Between pairs of up to 1,000 States: the background that a match must beat.",
        "centred": "The same, with the States' mean taken off.",
    }
    if result.outliers:
        glossary |= {
            "times median": "A dimension's root mean square, over the median dimension's.",
            "share": "Its share of the States' summed squared norms.",
        }
    return Description(findings, caveats, glossary)


def _outliers(result: "records.SpaceHealth", distinct: int) -> Finding:
    size = f"over {OUTLIER_RATIO} times the median one's size"
    if distinct < 2:  # In one vector of thousands of values, chance makes some that large.
        return untestable("outliers", f"any dimension is {size}", _needs_two("different", distinct))
    if (used := sum(map(bool, result.dimension_sizes))) < 3:
        reason = f"That takes 3 dimensions that are not always zero, and this has {used}."
        return untestable("outliers", f"any dimension is {size}", reason)
    share = f"That is {result.outlier_share:.1%} of the squared norms." if result.outliers else ""
    return shown(
        "outliers", _so_many(result.outliers, counted(result.width, "dimension"), size), share
    )


def lens(result: "records.Lens") -> Description:
    """Say what a lens cannot tell. It has no test."""
    caveats = [
        "The lens tests nothing. The head was trained on the last layer alone, so a token at an "
        "early layer may mean little."
    ]
    tops = [cell.tokens[:2] for variant in result.variants for cell in variant.layers]
    if ties := sum(len(top) == 2 and top[0].probability == top[1].probability for top in tops):
        caveats.append(
            f"In {counted(ties, 'cell')} the likeliest tokens tie, and any could be shown."
        )
    cell = "The likeliest next token and its probability. In a token, · is a space."
    return Description([], caveats, {"cell": cell})


def _so_many(count: int, things: str, what: str) -> str:
    number = f"{count:,}" if count else "none"
    return f"{number} of {things} {'are' if count > 1 else 'is'} {what}"


def _needs_two(kind: str, count: int) -> str:
    return f"That takes 2 {kind} States, and this has {count}."


def _sinks(count: int) -> list[str]:
    return [f"Left out {counted(count, 'attention-sink row')}."] if count else []


def _layers(layers: Sequence[int]) -> str:
    return f"layer{'s' if len(layers) > 1 else ''} {format_ranges(layers)}"
