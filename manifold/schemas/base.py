"""The base class of every record, and validation of a caller's arguments against one."""

from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from manifold import limits, validation
from manifold.errors import InvalidInput
from manifold.schemas import names

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

FailFastList = Annotated[list[T], Field(fail_fast=True)]
"""A list whose validation stops at the first bad item.

Describing each of a million bad items would take gigabytes.
"""


class Record(BaseModel):
    """An immutable value, with one JSON form for the command line and HTTP."""

    model_config = ConfigDict(frozen=True, defer_build=True)


def validated(kind: type[M], /, **fields: object) -> M:
    """Build a record from a caller's arguments, raising `InvalidInput` for the first bad one."""
    for name, value in fields.items():
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, str):
                validation.text(each, name, limits.TEXT_LENGTH)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "missing":
            raise InvalidInput(f"{problem['loc'][0]} is missing. Add it.") from None
        shown = validation.quoted(problem["input"])
        raise InvalidInput(f"{problem['loc'][0]} cannot be {shown}. {problem['msg']}.") from None


def parsed(kind: type[M], document: bytes | str, what: str) -> M:
    """Read a record from a caller's JSON, raising `InvalidInput` for the first bad field."""
    try:
        return kind.model_validate_json(document)
    except ValidationError as error:
        problem = error.errors()[0]
        place = validation.quoted(".".join(map(str, problem["loc"])))
        raise InvalidInput(
            f"{what} is malformed{f' at {place}' if problem['loc'] else ''}. {problem['msg']}."
        ) from None


ModelString = Annotated[str, AfterValidator(names.model_string)]
Label = Annotated[str, AfterValidator(lambda text: validation.label(text, "A label"))]
Layer = Annotated[int, AfterValidator(validation.layer_number)]
