"""The result of removing old States."""

from pydantic import Field

from manifold.schemas.base import Record


class Removal(Record):
    """What `remove_until` removed, or in a dry run would remove."""

    states: int = Field(description="How many States go.")
    models: dict[str, int] = Field(description="How many of each model.")
    tensor_bytes: int = Field(description="What their tensors and vectors take on the disk.")
    spared: int = Field(description="As old, but they have a name or belong to an experiment.")
    broken: int = Field(description="States that stay, and whose ancestry becomes `broken`.")
    broken_names: list[str] = Field(description="The first ten names among those.")
