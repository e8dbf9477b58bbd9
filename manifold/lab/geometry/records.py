"""What the geometry analyses find."""

from collections.abc import Iterable
from datetime import datetime
from typing import Literal

from pydantic import ConfigDict, Field

from manifold import limits, validation
from manifold.errors import InvalidInput
from manifold.schemas.base import FailFastList, Record
from manifold.schemas.lineage import Edge
from manifold.schemas.literals import Policy, Site
from manifold.schemas.tensors import Flag

Interval = tuple[float, float]
ProjectionMethod = Literal["pca", "umap"]


class LayerDivergence(Record):
    """Intervals are at 95%, for this layer alone unless their name says otherwise."""

    layer: int
    states: int
    distance: float = Field(description="Mean cosine distance over the pairs within a stem.")
    interval: Interval | None
    against_states: int | None = None
    against_distance: float | None = None
    against_interval: Interval | None = None
    ratio: float | None = Field(default=None, description="Null where either distance is zero.")
    ratio_interval: Interval | None = None
    simultaneous_interval: Interval | None = Field(
        default=None, description="Of the ratio. These hold over all the layers at once."
    )


class Band(Record):
    """Successive measured layers whose simultaneous intervals lie on one side of 1."""

    first: int
    last: int
    direction: Literal["above", "below"]
    ratio: float = Field(description="The geometric mean over its layers.")


class Divergence(Record):
    """How far apart a model holds a set of prompts, layer by layer."""

    model: str
    against: str | None
    site: Site
    policy: Policy
    stems: int
    layers: list[LayerDivergence]
    bands: list[Band]
    paired: bool = Field(description="The stored turns show that both models read the same texts.")
    tied: bool = Field(description="Requests or samples tie each model's layers together.")
    unit: Literal["prompt", "conversation"] = Field(
        default="prompt", description="What the bootstrap draws."
    )
    draws: int
    seed: int
    warnings: list[str]


class ClusterSeparation(Record):
    """How well a division of the traces parts their centres, in the full space."""

    parts: int
    between: float = Field(description="The share of the centres' variance between the parts.")
    null_mean: float
    null_high: float = Field(description="The null's 95th percentile, for this many parts.")
    p: float
    silhouette: float = Field(description="From -1 to 1; near 0, the parts overlap.")
    rows_between: float = Field(description="The share of all the rows' variance between them.")


class Curve(Record):
    state: str
    label: str
    basin: int | None = Field(description="Its place in `basins`, if it is in one.")
    group: str | None
    rows: list[int] = Field(description="The row of the trace that each point stands for.")
    points: list[tuple[float, float]]


class Basin(Record):
    states: list[str]


class Trajectories(Record):
    """One space's traces. Only `points` and `explained` depend on the projection."""

    model: str
    layer: int
    site: Site
    method: ProjectionMethod
    explained: tuple[float, float] | None = Field(description="PCA's shares of the variance.")
    curves: list[Curve]
    basins: list[Basin] = Field(description="Empty unless `separation.p` is 0.05 or less.")
    separation: ClusterSeparation | None = Field(description="Of the best division that was found.")
    group_separation: ClusterSeparation | None = Field(description="Of the groups that you named.")
    sinks: int = Field(description="Attention-sink rows, which are left out.")
    draws: int
    seed: int
    warnings: list[str]


class Distribution(Record):
    """The histogram has one more edge than counts."""

    count: int
    mean: float
    minimum: float
    p05: float
    p25: float
    median: float
    p75: float
    p95: float
    maximum: float
    edges: list[float]
    counts: list[int]


class PointDimension(Record):
    state: str
    row: int
    dimension: float | None = Field(description="Null if its k neighbours are equally far away.")


class Dimension(Record):
    """Local intrinsic dimension, by maximum likelihood from each point's k nearest."""

    model: str
    layer: int
    site: Site
    policy: Policy
    width: int
    k: int
    distribution: Distribution = Field(description="Over distinct points.")
    points: list[PointDimension]
    duplicates: int = Field(description="Points that repeat another, and share its estimate.")
    sinks: int = Field(description="Attention-sink rows, which are left out.")
    seed: int
    warnings: list[str]


class OutlierDimension(Record):
    dimension: int
    mean: float
    deviation: float
    times_median: float = Field(description="Its root mean square, over the median dimension's.")
    share: float = Field(description="Of the States' summed squared norms.")


class FlaggedState(Record):
    state: str
    flag: Flag


class SpaceHealth(Record):
    """Measured on the vectors that search uses. Lists stop at 100 entries; counts are whole."""

    model: str
    layer: int
    site: Site
    width: int
    states: int = Field(description="Those that were examined.")
    norms: Distribution | None
    large: int = Field(description="States whose norm is over ten times the median.")
    large_states: list[str]
    outliers: int = Field(description="Dimensions over six times the median dimension's size.")
    outlier_share: float
    outlier_dimensions: list[OutlierDimension]
    dimension_sizes: list[float] = Field(description="Each dimension's root mean square.")
    background: Distribution | None = Field(description="Cosines among up to 1,000 States.")
    centered_background: Distribution | None = Field(description="With the mean taken off.")
    duplicates: int = Field(description="States whose vector repeats an earlier one's.")
    duplicate_groups: list[list[str]]
    flagged: int
    flagged_states: list[FlaggedState]
    sinks: int = Field(description="Attention-sink rows in traces.")
    warnings: list[str]


AnalysisResult = Divergence | Trajectories | Dimension | SpaceHealth


def parse_groups(terms: Iterable[str]) -> dict[str, list[str]]:
    """Each term is `NAME=SELECTION`. A name that comes again gains members."""
    groups: dict[str, list[str]] = {}
    for term in terms:
        name, _, selection = term.partition("=")
        if not selection:
            raise InvalidInput(
                f"{validation.quoted(term)} is no group. Write it as NAME=SELECTION."
            )
        groups.setdefault(name, []).append(selection)
    return groups


# MERGED: The logit lens, and a study of prompt variants under a model and its adapter.


class LensToken(Record):
    id: int
    text: str
    probability: float


class LensCell(Record):
    layer: int
    state: str
    tokens: list[LensToken] = Field(description="The likeliest first.")


class LensColumn(Record):
    label: str
    layers: list[LensCell]


class Lens(Record):
    """What the model would say next if it stopped at each layer."""

    model: str
    variants: list[LensColumn]
    warnings: list[str]


class StudyProtocol(Record):
    """What each of a study's models is put through."""

    model_config = ConfigDict(extra="forbid")

    stems: FailFastList[FailFastList[str]] = Field(min_length=1, max_length=limits.STEMS)
    template: str = Field(description="Each variant takes the place of its {}.")
    chat: bool
    max_tokens: int = Field(ge=0, description="0 generates nothing, so there are no traces.")
    temperature: float = Field(ge=0, allow_inf_nan=False)
    top_p: float = Field(gt=0, le=1)
    seed: int = Field(ge=0, lt=2**32)
    trace_layers: FailFastList[int] | None = Field(description="Null for eight, evenly spaced.")
    method: ProjectionMethod


class StudyArm(Record):
    """One model of a study."""

    label: str
    model: str
    versions: dict[str, str]
    replies: list[str] = Field(description="One for each variant, stem by stem.")
    divergence: Divergence = Field(description="Against the base, unless this is the base.")
    against_adapter: Divergence | None = Field(description="If part of the adapter is off.")
    lens: Lens
    trajectories: list[Trajectories]


class StudySummary(Record):
    id: str
    name: str | None
    made_at: datetime
    models: list[str]


class Study(StudySummary):
    protocol: StudyProtocol
    arms: list[StudyArm] = Field(description="The base, the adapter, and each band turned off.")


class StudyList(Record):
    studies: list[StudySummary]


class ProjectedState(Record):
    state: str
    name: str | None
    conversation: str | None
    x: float
    y: float


class SpaceProjection(Record):
    """A space on its first two principal components. Nearness here is no edge."""

    model: str
    layer: int
    site: Site
    states: int = Field(description="How many the space has; `points` may be a sample.")
    explained: tuple[float, float] = Field(description="Each axis's share of the variance.")
    points: list[ProjectedState]
    edges: list[Edge] = Field(description="The recorded edges between these points.")
    warnings: list[str]
