"""The report of an erasure."""

from pydantic import Field

from manifold.schemas.base import Record


class Erasure(Record):
    """What an erasure removed, and what it could not.

    `remains` comes from a search of the whole store, and nothing that it names is deleted. What
    another scope said itself does not count, and a turn that shares only a question or an English
    greeting is merely in `notes`. The search leaves out a text of fewer than ten different bytes,
    and the tensor of a State that was removed earlier. For text that was forgotten or erased
    earlier, it finds only whole copies in other turns.
    """

    state: str | None = Field(description="The id of the State that was asked for, if one was.")
    conversations: list[str] = Field(
        default=[], description="The names of the conversations that were erased whole."
    )
    scope: str | None = Field(default=None, description="Whose words they were.")
    states: list[str] = Field(
        description="The id of every State that was erased, with the traces that held its words."
    )
    turns: int = Field(description="How many turns lost their text.")
    checkpoints: list[str] = Field(default=[], description="The ids of those that had read it.")
    recalled_by: list[str] = Field(
        default=[], description="The replies, such as `chat#4`, for which its words were recalled."
    )
    remains: list[str] = Field(description="Where the store still holds the same bytes, and why.")
    notes: list[str] = Field(description="What else went, and what erasing does not reach.")
