"""The per-request protocol: captures and mounts go in a request, and rows and counts come back.

docs/reference/engine-protocol.md describes it for the authors of servers.
"""

import base64
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from pydantic import (
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    ValidationError,
    model_validator,
)

from manifold import limits
from manifold.errors import InvalidInput
from manifold.schemas import tensors
from manifold.schemas.base import FailFastList, Record
from manifold.schemas.literals import CapturePolicy, CaptureSpan, Dtype, MountMode, Placement
from manifold.schemas.tensors import Array

VERSION = 1
KEY = "manifold"
"""The key of a request in `vllm_xargs`, and of its result in `kv_transfer_params`."""
REQUEST_FIELD = "vllm_xargs"
RESULT_FIELD = "kv_transfer_params"
HEADER = "x-manifold-protocol"
"""The response header, on each completion, by which a server shows that it has the protocol."""
DESCRIPTION_ROUTE = "/v1/manifold"
RESULT_ROUTE = "/v1/manifold/results/{token}"

R = TypeVar("R", bound=Record)


class _EncodedTensor(Record):
    dtype: Dtype
    shape: list[PositiveInt] = Field(min_length=2, max_length=3)
    data: str


def _decode_tensor(given: object) -> Array:
    if isinstance(given, np.ndarray):
        return given
    encoded = _EncodedTensor.model_validate(given)
    data = base64.b64decode(encoded.data, validate=True)
    return np.frombuffer(data, tensors.dtype_named(encoded.dtype)).reshape(encoded.shape)


def _encode_tensor(tensor: Array) -> dict[str, Any]:
    data = base64.b64encode(tensor.tobytes()).decode()
    return {"dtype": tensors.dtype_name(tensor.dtype), "shape": tensor.shape, "data": data}


Tensor = Annotated[Array, PlainValidator(_decode_tensor), PlainSerializer(_encode_tensor)]
Count = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
Position = Annotated[int, Field(gt=-(2**31), lt=2**31, strict=True)]


class _Order(Record):
    """Part of a request. A field that the server does not know is refused, and never skipped."""

    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)


class Description(Record):
    """The model that a server runs."""

    protocol: int = VERSION
    model: str
    width: PositiveInt
    blocks: PositiveInt
    architecture: str
    tokenizer: str
    dtype: Dtype
    placeholder: str | None = Field(
        description="Text that is one token, however often it is repeated. Null if none is known."
    )
    separators: list[str] = Field(description="What the chat template puts after each message.")


class Capture(_Order):
    """Rows to send back."""

    layers: FailFastList[Position] = Field(min_length=1)
    policy: CapturePolicy = "last"
    span: CaptureSpan = "reply"
    tail: Count | None = Field(
        default=None, description="Of the prompt, keep only the tokens of so many last characters."
    )
    max_rows: PositiveInt | None = Field(
        default=None, description="With more positions than this, the capture's result is null."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.layers != sorted(set(self.layers)):
            raise ValueError("the layers must rise")
        if self.tail is not None and (self.policy, self.span) != ("all", "both"):
            raise ValueError("a tail needs the policy all and the span both")
        return self


class Mount(_Order):
    """Rows to write. The fields are those of the engines' `Write`."""

    rows: Tensor
    layer: Position
    mode: MountMode = "add"
    positions: Placement | FailFastList[Position] = "first"
    alpha: FiniteFloat = 1.0
    follows: str | None = None


class Request(_Order):
    """What one completion request captures and mounts, in each of its choices."""

    protocol: Literal[1]
    token: str = Field(pattern=r"^[0-9a-f]{32}$", description="Random; the result repeats it.")
    captures: list[Capture] = Field(default_factory=list, max_length=limits.CAPTURES)
    mounts: FailFastList[Mount] = Field(default_factory=list)


class CapturedRows(Record):
    """What one capture holds of one choice."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    rows: Tensor = Field(description="[positions, layers, width]")
    positions: list[Position] = Field(description="A mean has the first of its span.")
    token_ids: list[Count] = Field(description="The token at each of those positions.")
    pieces: list[str] | None = Field(
        default=None, description="With a tail: each row's text, and then the last token's."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rows.ndim != 3 or not len(self.rows) == len(self.positions) == len(self.token_ids):
            raise ValueError("the rows must be [positions, layers, width], with a token for each")
        if self.pieces is not None and len(self.pieces) - len(self.rows) not in (0, 1):
            raise ValueError("there must be a piece for each row")
        return self


class ChoiceResult(Record):
    """The rows and counts of one choice."""

    index: NonNegativeInt
    prompt_tokens: Count = Field(description="Without the placeholders before the prompt.")
    sampled: Count = Field(description="How many tokens were generated.")
    captures: list[CapturedRows | None]
    counts: list[Count] = Field(description="For each mount, the positions that were written.")
    warnings: list[str] = Field(default_factory=list)


class Result(Record):
    """What comes back for one request."""

    token: str
    choices: list[ChoiceResult]


def parse(kind: type[R], given: object, what: str) -> R:
    """Read JSON text or its value. Raises InvalidInput, which never quotes the rows."""
    try:
        if isinstance(given, str | bytes):
            return kind.model_validate_json(given)
        return kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        where = ".".join([what, *map(str, problem["loc"])])[:200]
        raise InvalidInput(
            f"{where}: {problem['msg']}. Follow version {VERSION} of Manifold's engine protocol."
        ) from None
