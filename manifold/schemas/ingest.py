"""The options of an ingest, the errors that ask for one, and the report."""

import re
from collections.abc import Iterable
from typing import Annotated, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from manifold import limits, validation
from manifold.errors import InvalidInput
from manifold.schemas.base import Label, Layer, ModelString, Record
from manifold.schemas.literals import LayerNumbering, Policy, Site
from manifold.schemas.scopes import Scope

ARRAY_OPTIONS = ("key", "axes", "layers", "numbering", "blocks", "policy", "mask", "site")
"""The options that describe a file of arrays."""

# A suggested command has an option's name in capitals where its value is unknown. KEY and MASK
# are refused later, once the file is open and its arrays can be listed.
_PLACEHOLDER_HINTS = {
    "model": "the model's name, such as Qwen/Qwen3-0.6B",
    "layer": "the layer's number",
    "layers": "the layers' numbers, such as 0-3,15",
    "axes": "sample, layer or position for each axis, and then width, with commas",
    "numbering": f"one of {', '.join(get_args(LayerNumbering))}",
    "blocks": "the model's number of blocks",
}
_LAYER_RANGE = re.compile(r"(-1|[0-9]{1,5})(?:-([0-9]{1,5}))?")


def parse_layers(text: str) -> list[int]:
    """Expand text such as `0-3,15,20` into layer numbers, in the order given."""
    layers: list[int] = []
    for part in text.split(","):
        match = _LAYER_RANGE.fullmatch(part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        layers += span
        if not span or span[-1] > limits.LAYER or len(set(layers)) < len(layers):
            raise InvalidInput(
                f"{validation.quoted(text)} is not a list of layers. Give each once, as in "
                "0-3,15,20."
            )
    return layers


def _comma_separated(value: object) -> str:
    """Normalise a list, or its text, to lower-case items with commas between them."""
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    text = ",".join(map(str, value)) if is_list else value  # type: ignore[call-overload]
    return "".join(validation.text(text, "A list", 2**16).lower().split()).strip("[]")


def _layers(value: object) -> str:
    parse_layers(text := _comma_separated(value))
    return text


def _axes(value: object) -> str:
    *leading, last = (text := _comma_separated(value)).split(",")
    others = [axis for axis in leading if axis != "sample"]
    if last != "width" or sorted(others) not in (
        [],
        ["layer"],
        ["position"],
        ["layer", "position"],
    ):
        raise InvalidInput(
            f"{validation.quoted(value)} is not a list of axes. Name each as sample, layer or "
            "position, of which only sample may repeat, and end with width."
        )
    return text


class IngestOptions(Record):
    """What to assume about the files of one ingest, and how to treat them."""

    model_config = ConfigDict(extra="forbid", defer_build=False)

    model: ModelString | None = Field(
        default=None, description="Fills in a model that the source omits."
    )
    layer: Layer | None = Field(default=None, description="Fills in a layer that the source omits.")
    as_model: ModelString | None = Field(default=None, description="Overrides the source's model.")
    scope: Scope | None = Field(default=None, description="The scope of its conversations.")
    conversation_prefix: str = Field(
        default="", description="Goes before each conversation's name."
    )
    restore: bool = Field(
        default=False, description="Revive removed States, cut edges and old names."
    )
    dry_run: bool = Field(default=False, description="Report what would happen, and store nothing.")
    key: Label | None = Field(default=None, description="Which arrays to take; * is any text.")
    axes: Annotated[str, BeforeValidator(_axes)] | None = Field(
        default=None, description="What the axes are, such as layer,position,width."
    )
    layers: Annotated[str, BeforeValidator(_layers)] | None = Field(
        default=None, description="The layers along the layer axis, such as 0-3,15,20."
    )
    numbering: LayerNumbering | None = Field(
        default=None, description="Whose layer numbers they are."
    )
    blocks: Annotated[int, Field(ge=1, le=limits.LAYER)] | None = Field(
        default=None, description="How many blocks the model has, unless that is declared."
    )
    policy: Policy | None = Field(
        default=None, description="Reduces the positions, or says how they were reduced."
    )
    mask: Label | None = Field(default=None, description="The key of the padding mask, or none.")
    site: Site | None = Field(default=None, description="final_norm if taken after the final norm.")

    @model_validator(mode="before")
    @classmethod
    def _refuse_placeholders(cls, given: object) -> object:
        left = [
            f"{value} is a placeholder: replace it with {_PLACEHOLDER_HINTS[option]}."
            for name, value in (given.items() if isinstance(given, dict) else ())
            if (option := name.removeprefix("as_")) in _PLACEHOLDER_HINTS
            and isinstance(value, str)
            and value == option.upper()
        ]
        if left:
            raise InvalidInput(" ".join(left))
        return given

    @model_validator(mode="after")
    def _refuse_layer_with_layers(self) -> "IngestOptions":
        if self.layer is not None and self.layers is not None:
            raise InvalidInput("--layer and --layers say the same thing. Give one of them.")
        return self


class UnclearOption(InvalidInput):
    """An option for a file of arrays is absent or wrong, and the file points to its value.

    `answer` maps options to those values. They are only ever suggested, never acted on.
    """

    def __init__(self, question: str, **answer: object) -> None:
        super().__init__(question)
        self.answer = answer


class MissingOption(UnclearOption):
    """An option is absent that only the user can know, so the suggestion has a placeholder.

    `trial` stands in for the value while further questions are looked for. Give none if those
    questions depend on the answer.
    """

    def __init__(self, question: str, option: str, trial: object = None, **answer: object) -> None:
        super().__init__(question, **answer, **{option: trial})
        self.option = option


class Notice(Record):
    """Why a file, or a part of one, was skipped or refused."""

    path: str = Field(description="The file, object or folder.")
    reason: str = Field(description="The cause, and what to do about it.")
    code: str = Field(description="The kind of reason, for programs.")


class Placement(Record):
    """Where the new States of one file of arrays went."""

    path: str = Field(description="The file.")
    model: str = Field(description="The model that the States are stored under.")
    site: Site = Field(description="Where in the model they were taken.")
    policy: Policy = Field(description="How their positions were kept or reduced.")
    layers: list[int] = Field(description="Their layers, in Manifold's numbering.")
    states: int = Field(description="How many States there are.")


class IngestReport(BaseModel):
    """What an ingest added, and what it skipped or refused."""

    added: list[str] = Field(default=[], description="The ids of the new States.")
    turns: int = Field(default=0, description="How many turns were new.")
    omitted_parts: int = Field(default=0, description="Images, audio and files in those turns.")
    named: list[str] = Field(default=[], description="Names given from alias files.")
    new_models: list[str] = Field(default=[], description="Models that this ingest created.")
    restored_edges: int = Field(default=0, description="Cut edges that `restore` brought back.")
    skipped: list[Notice] = Field(default=[], description="What was passed over, through no fault.")
    failed: list[Notice] = Field(default=[], description="What was refused.")
    placed: list[Placement] = Field(default=[], description="Where each file of arrays went.")
    warnings: list[Notice] = Field(default=[], description="Remarks on files that were stored.")

    def extend(self, other: "IngestReport") -> None:
        """Add another report's entries and counts to this one."""
        for name, value in other:
            setattr(self, name, getattr(self, name) + value)

    def __repr__(self) -> str:
        return (
            f"<IngestReport: {len(self.added)} added, {self.turns} turns, {len(self.named)} named, "
            f"{len(self.skipped)} skipped, {len(self.failed)} failed>"
        )

    __str__ = __repr__
