"""The logit lens, and a study of prompt variants under a model and its adapter."""

from datetime import datetime

from pydantic import ConfigDict, Field

from manifold.schemas import limits
from manifold.schemas.geometry import Divergence, Projection, Trajectories
from manifold.schemas.records import Many, Record


class Candidate(Record):
    id: int
    text: str
    probability: float


class LensCell(Record):
    layer: int
    state: str
    tokens: list[Candidate] = Field(description="The likeliest first.")


class LensColumn(Record):
    label: str
    layers: list[LensCell]


class Lens(Record):
    """What the model would say next if it stopped at each layer."""

    model: str
    variants: list[LensColumn]
    warnings: list[str]


class Protocol(Record):
    """What each of a study's models is put through."""

    model_config = ConfigDict(extra="forbid")

    stems: Many[Many[str]] = Field(min_length=1, max_length=limits.STEMS)
    template: str = Field(description="Each variant takes the place of its {}.")
    chat: bool
    max_tokens: int = Field(ge=0, description="0 generates nothing, so there are no traces.")
    temperature: float = Field(ge=0, allow_inf_nan=False)
    top_p: float = Field(gt=0, le=1)
    seed: int = Field(ge=0, lt=2**32)
    trace_layers: Many[int] | None = Field(description="Null for eight, evenly spaced.")
    method: Projection


class Arm(Record):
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
    protocol: Protocol
    arms: list[Arm] = Field(description="The base, the adapter, and each band turned off.")


class StudyList(Record):
    studies: list[StudySummary]
