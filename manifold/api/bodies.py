"""What requests carry. The client builds the same classes that the server reads."""

from pydantic import BaseModel, ConfigDict, Field

from manifold import limits
from manifold.schemas.base import FailFastList, Label
from manifold.schemas.literals import ConversationFilter, Metric, Policy, Site

_WHEN = "Unix seconds or ISO 8601; UTC if it has no zone."


class Body(BaseModel):
    # A misspelt filter that was ignored would give a wrong answer that looks right.
    model_config = ConfigDict(extra="forbid")


class Question(Body):
    k: int = 10
    metric: Metric = "cosine"
    named_only: bool = False
    policy: Policy | None = None
    session: str | None = None
    since: float | str | None = Field(default=None, description=f"At or after. {_WHEN}")
    until: float | str | None = Field(default=None, description=f"Before. {_WHEN}")


class NeighborsQuestion(Question):
    conversation: ConversationFilter | None = None
    approximate: bool = False


class MutualQuestion(Question):
    model: str | None = None
    layer: int | None = None
    site: Site = "residual"
    k: int = 1


class SpaceQuestion(Question):
    model: str
    layer: int
    site: Site = "residual"
    approximate: bool = False


class VectorQuestion(SpaceQuestion):
    vector: FailFastList[float] = Field(max_length=limits.WIDTH)


class NewRows(Body):
    model: str
    layer: int
    policy: Policy | None = None
    origin: str | None = None
    site: Site = "residual"
    session: str | None = None


class NewState(NewRows):
    name: str | None = None
    parents: list[str] = []


class NewName(Body):
    name: str | None


class Link(Body):
    parent: str
    child: str


class Links(Body):
    edges: FailFastList[Link]


class Declaration(Body):
    name: str
    width: int
    blocks: int | None = None
    architecture: str | None = None


class ModelAlias(Body):
    alias: str
    model: str


class ModelRename(Body):
    model: str
    name: str


class Selection(Body):
    selection: FailFastList[Label] = Field(max_length=limits.SELECTED)
