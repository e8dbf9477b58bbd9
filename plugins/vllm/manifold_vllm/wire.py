"""Version 1 of the engine protocol, which docs/reference/engine-protocol.md describes."""

import base64
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

VERSION = 1

Json = dict[str, Any]
Dtype = Literal["bfloat16", "float16", "float32", "float64"]
Policy = Literal["last", "first", "mean", "all"]
Mode = Literal["add", "replace"]
Placement = Literal["first", "all", "ordered", "prefix"]
Number = Annotated[int, Field(gt=-(2**31), lt=2**31)]
Numbers = Annotated[list[Number], Field(min_length=1, fail_fast=True)]


class BadRequest(ValueError):
    """A request that is malformed, or does not fit the model or the prompt. vLLM answers 400."""


@dataclass(frozen=True)
class Description:
    """The model that the server runs."""

    model: str
    tokenizer: str
    width: int
    blocks: int
    architecture: str
    dtype: str
    placeholder: str | None
    separators: list[str]
    protocol: int = VERSION

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Matrix(_Strict):
    dtype: Dtype
    shape: Annotated[list[Annotated[Number, Field(gt=0)]], Field(min_length=2, max_length=2)]
    data: str

    def decode(self) -> torch.Tensor:
        dtype, (rows, width) = getattr(torch, self.dtype), self.shape
        try:
            data = base64.b64decode(self.data, validate=True)
        except ValueError:
            data = b""
        if len(data) != rows * width * dtype.itemsize:
            raise BadRequest(
                f"A mount's data does not hold {rows:,} by {width:,} values of {self.dtype}. Send "
                "the base64 of their bytes."
            )
        return from_bytes(data, dtype, width)


class Capture(_Strict):
    layers: Numbers
    policy: Policy = "last"
    span: Literal["reply", "prompt", "both"] = "reply"
    tail: Annotated[Number, Field(ge=0)] | None = None
    max_rows: Annotated[Number, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.layers != sorted(set(self.layers)):
            raise ValueError("the layers must rise")
        if self.tail is not None and (self.policy, self.span) != ("all", "both"):
            raise ValueError("a tail needs the policy all and the span both")
        return self


class Mount(_Strict):
    rows: Matrix
    layer: Number
    mode: Mode = "add"
    positions: Placement | Numbers = "first"
    alpha: float = 1.0
    follows: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        rows = self.rows.shape[0]
        if self.follows is not None and self.positions != "prefix":
            raise ValueError("only a prefix follows a text")
        if self.positions in ("first", "all") and rows > 1:
            raise ValueError(f"a mount on {self.positions} takes one row")
        if isinstance(self.positions, list):
            if len(set(self.positions)) < len(self.positions):
                raise ValueError("a position is listed twice")
            if rows not in (1, len(self.positions)):
                raise ValueError("a list of positions takes one row, or a row for each")
        return self

    @property
    def added_tokens(self) -> int:
        """How many placeholders the server puts before the prompt for it."""
        return self.rows.shape[0] if self.positions == "prefix" and self.follows is None else 0


class Request(_Strict):
    protocol: Literal[1]
    token: str = Field(pattern=r"^[0-9a-f]{32}$")
    captures: list[Capture] = Field(default=[], max_length=64, fail_fast=True)
    mounts: list[Mount] = Field(default=[], fail_fast=True)


def parse(given: Any) -> Request:
    """Read a request's JSON text. The error never quotes the rows."""
    try:
        return Request.model_validate_json(given)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        where = ".".join(["vllm_xargs.manifold", *map(str, problem["loc"])])[:200]
        raise BadRequest(
            f"{where}: {problem['msg']}. Follow version {VERSION} of Manifold's engine protocol."
        ) from None


def encode_tensor(data: bytes, dtype: str, shape: list[int]) -> Json:
    return {"dtype": dtype, "shape": shape, "data": base64.b64encode(data).decode()}


def to_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


def from_bytes(data: bytes, dtype: torch.dtype, width: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype).view(-1, width)
