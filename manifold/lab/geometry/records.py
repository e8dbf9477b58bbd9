"""The records that the geometry analyses and studies return."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, computed_field

from manifold import limits, validation
from manifold.errors import InvalidInput
from manifold.lab.geometry import findings as wording
from manifold.schemas.base import FailFastList, Record
from manifold.schemas.findings import Finding, unsaid
from manifold.schemas.lineage import Edge
from manifold.schemas.literals import Policy, Site
from manifold.schemas.tensors import Flag

Interval = tuple[float, float]
ProjectionMethod = Literal["pca", "umap"]

_StateId = Annotated[str, Field(description="The State's id.")]
_Seed = Annotated[int, Field(description="The same seed gives the same result.")]
_Warnings = Annotated[
    list[str], Field(description="What was left out, and what may bias the result.")
]


class Described(Record):
    """A result that says in words what it shows. Every face prints these sentences."""

    warnings: _Warnings

    def _describe(self) -> wording.Description:
        raise NotImplementedError

    @computed_field  # type: ignore[prop-decorator]
    @property
    def findings(self) -> list[Finding]:
        """Each claim, and whether it is shown, is not shown, or could not be tested."""
        return self._describe().findings

    @computed_field  # type: ignore[prop-decorator]
    @property
    def caveats(self) -> list[str]:
        """All that a reader of the findings should know, with `warnings` among it."""
        findings, caveats, _ = self._describe()
        said = " ".join(caveats)
        return caveats + [each for each in unsaid(self.warnings, findings) if each not in said]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def glossary(self) -> dict[str, str]:
        """What the columns of its tables, and its other terms, mean."""
        return self._describe().glossary


class LayerDivergence(Record):
    """The divergence at one layer. An interval is null where there are too few prompts."""

    layer: int
    states: int = Field(description="How many of the model's States were measured.")
    distance: float = Field(description="Mean cosine distance over the pairs within a stem.")
    interval: Interval | None = Field(description="95% for `distance`, at this layer alone.")
    against_states: int | None = Field(default=None, description="`states` of the other model.")
    against_distance: float | None = Field(default=None, description="Its `distance`.")
    against_interval: Interval | None = Field(default=None, description="Its `interval`.")
    ratio: float | None = Field(
        default=None, description="`distance` over `against_distance`; null where either is zero."
    )
    ratio_interval: Interval | None = Field(
        default=None, description="95% for `ratio`, at this layer alone."
    )
    simultaneous_interval: Interval | None = Field(
        default=None, description="95% for `ratio`, over all the layers at once."
    )


class Band(Record):
    """Successive measured layers whose simultaneous intervals lie on one side of 1."""

    first: int = Field(description="Its first layer.")
    last: int = Field(description="Its last layer, which is included.")
    direction: Literal["above", "below"] = Field(description="The side of 1 that the ratio is on.")
    ratio: float = Field(description="The geometric mean over its layers.")


class Divergence(Described):
    """How far apart a model holds a set of prompts, layer by layer."""

    model: str
    against: str | None = Field(description="The model that the ratios divide by.")
    site: Site
    policy: Policy
    stems: int = Field(description="How many families of prompts were pooled.")
    layers: list[LayerDivergence] = Field(description="In ascending order.")
    bands: list[Band] = Field(description="Where the ratio is shown to differ from 1.")
    paired: bool = Field(description="The stored turns show that both models read the same texts.")
    tied: bool = Field(description="Every layer of a model has the same requests or samples.")
    unit: Literal["prompt", "conversation"] = Field(
        default="prompt", description="What the bootstrap resamples."
    )
    draws: int = Field(description="The number of bootstrap resamples.")
    seed: _Seed

    def _describe(self) -> wording.Description:
        return wording.divergence(self)


class ClusterSeparation(Record):
    """How well a partition of the traces separates their centres, in the full space."""

    parts: int = Field(description="How many parts the partition has.")
    sizes: list[int] = Field(
        default=[], description="The different traces in each; empty in an older study."
    )
    between: float = Field(description="The share of the centres' variance between the parts.")
    null_mean: float = Field(description="The mean of that share under the null.")
    null_high: float = Field(description="The null's 95th percentile, for this many parts.")
    p: float = Field(description="The p-value of `between` under the null.")
    silhouette: float = Field(description="From -1 to 1; near 0, the parts overlap.")
    rows_between: float = Field(description="The share of all the rows' variance between them.")


class Curve(Record):
    """One trace, projected into the plane."""

    state: _StateId
    label: str = Field(description="The run's name, or else its prompt, or else a short id.")
    basin: int | None = Field(description="Its index in `basins`, if it is in one.")
    group: str | None = Field(description="The named group that it is in, if any.")
    rows: list[int] = Field(description="The row of the trace that each point stands for.")
    points: list[tuple[float, float]] = Field(description="Each point's x and y.")


class Basin(Record):
    """A cluster of traces."""

    states: list[str] = Field(description="The traces' ids.")


class Trajectories(Described):
    """One space's traces as curves. Only `points` and `explained` depend on the projection."""

    model: str
    layer: int
    site: Site
    method: ProjectionMethod
    explained: tuple[float, float] | None = Field(description="PCA's shares of the variance.")
    curves: list[Curve] = Field(description="One for each trace.")
    basins: list[Basin] = Field(description="Empty unless they are shown: see `findings`.")
    separation: ClusterSeparation | None = Field(description="Of the best clustering found.")
    group_separation: ClusterSeparation | None = Field(
        description="Of the groups that you named; null if one holds only copies of a trace."
    )
    sinks: int = Field(description="Attention-sink rows, which are left out.")
    draws: int = Field(description="The number of draws from each null.")
    seed: _Seed

    def _describe(self) -> wording.Description:
        return wording.trajectories(self)


class Distribution(Record):
    """The count, mean, percentiles and histogram of some values."""

    count: int
    mean: float
    minimum: float
    p05: float
    p25: float
    median: float
    p75: float
    p95: float
    maximum: float
    edges: list[float] = Field(description="The histogram's bin edges: one more than `counts`.")
    counts: list[int] = Field(description="How many values are in each bin.")


class PointDimension(Record):
    """The intrinsic dimension around one point."""

    state: _StateId
    row: int = Field(description="The point's row in the State.")
    dimension: float | None = Field(description="Null if its k neighbours are equally far away.")


class Dimension(Described):
    """Local intrinsic dimension, by maximum likelihood from each point's k nearest."""

    model: str
    layer: int
    site: Site
    policy: Policy
    width: int = Field(description="The number of dimensions that the space has.")
    k: int = Field(description="The neighbours used: fewer than asked for if points are few.")
    distribution: Distribution = Field(description="Of the estimates, over distinct points.")
    points: list[PointDimension] = Field(description="Each point's estimate.")
    duplicates: int = Field(description="Points that repeat another, and share its estimate.")
    sinks: int = Field(description="Attention-sink rows, which are left out.")
    seed: _Seed

    def _describe(self) -> wording.Description:
        return wording.dimension(self)


class OutlierDimension(Record):
    """A dimension whose values are far larger than those of the others."""

    dimension: int = Field(description="Its index.")
    mean: float = Field(description="Its mean over the States.")
    deviation: float = Field(description="Its standard deviation.")
    times_median: float = Field(description="Its root mean square, over the median dimension's.")
    share: float = Field(description="Its share of the States' summed squared norms.")


class FlaggedState(Record):
    """A State that is zero or overflows, and so is left out of search."""

    state: _StateId
    flag: Flag


class SpaceHealth(Described):
    """Statistics of the vectors that search uses. Lists stop at 100 entries; counts are whole."""

    model: str
    layer: int
    site: Site
    width: int = Field(description="The number of dimensions that the space has.")
    states: int = Field(description="How many States were examined.")
    norms: Distribution | None = Field(description="Null if every State is flagged.")
    large: int = Field(description="States whose norm is over ten times the median.")
    large_states: list[str] = Field(description="Their ids.")
    outliers: int = Field(description="Dimensions over six times the median dimension's size.")
    outlier_share: float = Field(description="Their share of the summed squared norms.")
    outlier_dimensions: list[OutlierDimension] = Field(description="The largest first.")
    dimension_sizes: list[float] = Field(description="Each dimension's root mean square.")
    background: Distribution | None = Field(description="Cosines among up to 1,000 States.")
    centered_background: Distribution | None = Field(description="With the mean taken off.")
    duplicates: int = Field(description="States whose vector repeats an earlier one's.")
    duplicate_groups: list[list[str]] = Field(description="The ids that share each such vector.")
    flagged: int = Field(description="States that are zero or overflow.")
    flagged_states: list[FlaggedState]
    sinks: int = Field(description="Attention-sink rows in traces.")

    def _describe(self) -> wording.Description:
        return wording.health(self)


AnalysisResult = Divergence | Trajectories | Dimension | SpaceHealth


class ProjectedState(Record):
    """A State's position on the first two principal components."""

    state: _StateId
    name: str | None
    conversation: str | None
    x: float
    y: float


class SpaceProjection(Record):
    """A space on its first two principal components. Nearness here implies no lineage."""

    model: str
    layer: int
    site: Site
    states: int = Field(description="How many the space has; `points` may be a sample.")
    explained: tuple[float, float] = Field(description="Each axis's share of the variance.")
    points: list[ProjectedState]
    edges: list[Edge] = Field(description="The recorded edges between these points.")
    warnings: _Warnings


class LensToken(Record):
    """A token that could come next."""

    id: int = Field(description="Its id in the vocabulary.")
    text: str
    probability: float


class LensCell(Record):
    """The likeliest tokens for one prompt at one layer."""

    layer: int
    state: _StateId
    tokens: list[LensToken] = Field(description="The likeliest first.")


class LensColumn(Record):
    """One prompt, read at each of its layers."""

    label: str = Field(description="The run's name, or else its prompt, or else a short id.")
    layers: list[LensCell] = Field(description="In ascending order.")


class Lens(Described):
    """What the model would say next if it stopped at each layer."""

    model: str
    variants: list[LensColumn] = Field(description="One for each request or sample.")

    def _describe(self) -> wording.Description:
        return wording.lens(self)


class LensStates(Record):
    """The States that a lens is to read."""

    model: str
    labels: list[str] = Field(description="One for each request or sample.")
    columns: list[list[str]] = Field(description="The ids of each one's States, by layer.")
    warnings: _Warnings


class StudyProtocol(Record):
    """The prompts and settings that each of a study's models is run with."""

    model_config = ConfigDict(extra="forbid")

    stems: FailFastList[FailFastList[str]] = Field(
        min_length=1, max_length=limits.STEMS, description="Each stem's variants."
    )
    template: str = Field(description="Each variant takes the place of its {}.")
    chat: bool = Field(description="Each prompt is sent as a user's message.")
    max_tokens: int = Field(ge=0, description="0 generates nothing, so there are no traces.")
    temperature: float = Field(ge=0, allow_inf_nan=False)
    top_p: float = Field(gt=0, le=1)
    seed: int = Field(ge=0, lt=2**32, description="For the sampling and for the analyses.")
    trace_layers: FailFastList[int] | None = Field(description="Null for eight, evenly spaced.")
    method: ProjectionMethod


class ModelRun(Record):
    """What one model of a study gave while it was in memory."""

    label: str = Field(description="`base`, `adapter`, or where the adapter is off.")
    stems: FailFastList[FailFastList[str]] = Field(description="The ids of each stem's States.")
    replies: FailFastList[str] = Field(description="The text of each variant's reply.")
    traces: FailFastList[str] = Field(description="The ids of the replies' States.")
    lens: Lens
    versions: dict[str, str]


class StudyRuns(Record):
    """A study whose models have run, and which is still to be analysed."""

    model_config = ConfigDict(extra="forbid")

    name: str | None = None
    protocol: StudyProtocol
    runs: FailFastList[ModelRun] = Field(description="The base, the adapter, and each band.")


class StudyArm(Record):
    """The results for one model of a study."""

    label: str = Field(description="`base`, `adapter`, or where the adapter is off.")
    model: str
    versions: dict[str, str] = Field(description="The libraries and settings that it ran with.")
    replies: list[str] = Field(description="One for each variant, stem by stem.")
    divergence: Divergence = Field(description="Against the base, unless this is the base.")
    against_adapter: Divergence | None = Field(description="If part of the adapter is off.")
    lens: Lens
    trajectories: list[Trajectories] = Field(description="One for each traced layer.")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def basins(self) -> Finding:
        """Whether the replies' traces fall into basins, allowing for the layers that were tried."""
        return wording.basins_at_any_layer(self.trajectories)


class StudySummary(Record):
    """A stored study, without its results."""

    id: str
    name: str | None
    made_at: datetime
    models: list[str] = Field(description="Each arm's model.")


class Study(StudySummary):
    """Prompt variants, analysed under a model with and without its adapter."""

    protocol: StudyProtocol
    arms: list[StudyArm] = Field(description="The base, the adapter, and each band turned off.")


class StudyList(Record):
    """A store's studies, oldest first."""

    studies: list[StudySummary]


def parse_groups(terms: Iterable[str]) -> dict[str, list[str]]:
    """Parse `NAME=SELECTION` terms into groups. A name that is repeated gains members."""
    groups: dict[str, list[str]] = {}
    for term in terms:
        name, _, selection = term.partition("=")
        if not selection:
            raise InvalidInput(
                f"{validation.quoted(term)} is no group. Write it as NAME=SELECTION."
            )
        groups.setdefault(name, []).append(selection)
    return groups
