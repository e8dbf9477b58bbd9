"""The settings of a run, as callers give them, and their checks."""

from collections.abc import Iterable
from dataclasses import asdict, fields
from typing import Annotated, Any, Literal, TypedDict

from pydantic import BeforeValidator, ConfigDict, Field

from manifold.engines.protocol import Capture, Sampling
from manifold.schemas import checks
from manifold.schemas.records import Record, validated
from manifold.schemas.turns import SamplingSettings
from manifold.schemas.words import CapturePolicy, Span

Layers = int | Iterable[int] | Literal["all"] | None


class GenerateOptions(TypedDict, total=False):
    layers: Layers
    policy: CapturePolicy | None
    span: Span
    max_tokens: int
    min_tokens: int
    temperature: float
    top_p: float
    seed: int | None
    stop: str | Iterable[str]
    forced: Iterable[int]
    logits: bool


def _layers(layers: Any) -> Any:
    if layers is None or isinstance(layers, str):
        return layers
    listed = layers if isinstance(layers, Iterable) else [layers]
    return tuple(sorted({checks.layer_number(layer) for layer in listed}))


class Options(Record):
    model_config = ConfigDict(extra="forbid")

    layers: Annotated[
        Annotated[tuple[int, ...], Field(min_length=1)] | Literal["all"] | None,
        BeforeValidator(_layers),
    ] = None
    policy: CapturePolicy | None = None
    span: Span = "reply"
    max_tokens: int = Field(default=64, ge=1)
    min_tokens: int = Field(default=0, ge=0)
    temperature: float = Field(default=0, ge=0, allow_inf_nan=False)
    top_p: float = Field(default=1, gt=0, le=1)
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    stop: Annotated[
        tuple[str, ...], BeforeValidator(lambda s: [s] if isinstance(s, str) else s)
    ] = ()
    forced: tuple[int, ...] = ()
    logits: bool = False

    def capture(self) -> Capture:
        return Capture(self.layers, self.policy, self.span)

    def settings(self) -> SamplingSettings:
        return validated(
            SamplingSettings, **asdict(self.sampling()) | {"forced": self.forced or None}
        )

    def sampling(self) -> Sampling:
        return Sampling(**{each.name: getattr(self, each.name) for each in fields(Sampling)})
