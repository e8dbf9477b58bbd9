"""What a request asks of the gateway, in its `X-Manifold-*` headers."""

from urllib.parse import unquote_to_bytes

from pydantic import ConfigDict, Field

from manifold import validation
from manifold.errors import InvalidInput
from manifold.schemas.base import Label, Record, validated
from manifold.schemas.literals import MountMode, MountPositions
from manifold.schemas.mounts import Mount
from manifold.schemas.states import Ref

PREFIX = "x-manifold-"


class GatewayOptions(Record):
    model_config = ConfigDict(defer_build=False)

    conversation: Label | None = None
    parent: Label | None = None
    name: Label | None = None
    reply: Label | None = None
    mount: Label | None = None
    recall: str | None = None
    within: Label | None = None
    allow_incomplete: bool = False
    layer: int | None = None
    row: int | None = None
    mode: MountMode | None = None
    positions: MountPositions = "first"
    alpha: float | None = Field(default=None, allow_inf_nan=False)

    @property
    def wants_mount(self) -> bool:
        return self.mount is not None or self.recall is not None

    def mount_of(self, source: Ref) -> Mount:
        settings = self.model_dump(include={"layer", "mode", "positions", "alpha"})
        return Mount(source, rows=self.row, **settings)


_FOR_RECALL = {"within", "allow_incomplete"}
_FOR_A_MOUNT = {"layer", "row", "mode", "positions", "alpha"}


def parse_options(headers: list[tuple[bytes, bytes]]) -> GatewayOptions:
    """A misspelt or idle header is refused, or a run would pass for mounted that was not."""
    given = {}
    for raw_name, value in headers:
        header = raw_name.decode("latin-1")
        if header.startswith(PREFIX) and value.strip():
            field = header.removeprefix(PREFIX).replace("-", "_")
            if field not in GatewayOptions.model_fields or field in given:
                raise InvalidInput(
                    f"The header {validation.quoted(header)} is unknown or repeated. The gateway "
                    f"takes one each of: {', '.join(map(_header, GatewayOptions.model_fields))}."
                )
            given[field] = _text(value, header)
    if given.get("positions") in ("prefix", "ordered"):
        raise InvalidInput(
            "The patched vLLM mounts one row, at `first` or `all` positions. To mount a whole "
            "trace, use `manifold generate --model`, which runs the model itself."
        )
    wishes = validated(GatewayOptions, **given)
    if wishes.mount and wishes.recall:
        raise InvalidInput("Send X-Manifold-Mount or X-Manifold-Recall, not both.")
    idle = given.keys() & (set() if wishes.recall else _FOR_RECALL)
    idle |= given.keys() & (set() if wishes.wants_mount else _FOR_A_MOUNT)
    if idle:
        needed = "X-Manifold-Recall" if idle <= _FOR_RECALL else "X-Manifold-Mount or -Recall"
        raise InvalidInput(f"{_header(min(idle))} does nothing without {needed}. Add that.")
    return wishes


def _header(field: str) -> str:
    return (PREFIX + field.replace("_", "-")).title()


def _text(value: bytes, header: str) -> str:
    try:
        return unquote_to_bytes(value.strip()).decode()
    except UnicodeDecodeError:
        raise InvalidInput(f"The header {header} is not UTF-8. Percent-encode it.") from None
