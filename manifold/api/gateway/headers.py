"""Parse the `X-Manifold-*` request headers."""

from urllib.parse import unquote_to_bytes

from pydantic import ConfigDict, Field

from manifold import validation
from manifold.errors import InvalidInput
from manifold.schemas.base import Label, Record, validated
from manifold.schemas.literals import MountMode, MountPositions
from manifold.schemas.mounts import Mount
from manifold.schemas.states import Ref

PREFIX = "x-manifold-"

_RECALL_OPTIONS = {"within", "allow_incomplete"}
_MOUNT_OPTIONS = {"layer", "row", "mode", "positions", "alpha"}


class GatewayOptions(Record):
    """A request's options. Each field is a header: `within` is `X-Manifold-Within`."""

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

    def to_mount(self, source: Ref) -> Mount:
        """Return the mount of `source` with these settings."""
        settings = self.model_dump(include={"layer", "mode", "positions", "alpha"})
        return Mount(source, rows=self.row, **settings)


def parse_options(headers: list[tuple[bytes, bytes]]) -> GatewayOptions:
    """Parse the `X-Manifold-*` headers among a request's raw ones.

    A header that is unknown, repeated or without effect is rejected, so that a typo cannot
    silently skip a mount.
    """
    given = {}
    for raw_name, value in headers:
        header = raw_name.decode("latin-1")
        if header.startswith(PREFIX) and value.strip():
            field = header.removeprefix(PREFIX).replace("-", "_")
            if field not in GatewayOptions.model_fields or field in given:
                known = ", ".join(map(_header_name, GatewayOptions.model_fields))
                raise InvalidInput(
                    f"The header {validation.quoted(header)} is unknown or repeated. The gateway "
                    f"takes one each of: {known}."
                )
            given[field] = _decode(value, header)
    if given.get("positions") in ("prefix", "ordered"):
        raise InvalidInput(
            "The patched vLLM mounts one row, at `first` or `all` positions. To mount a whole "
            "trace, use `manifold generate --model`, which runs the model itself."
        )
    options = validated(GatewayOptions, **given)
    if options.mount and options.recall:
        raise InvalidInput("Send X-Manifold-Mount or X-Manifold-Recall, not both.")
    unused = given.keys() & (set() if options.recall else _RECALL_OPTIONS)
    unused |= given.keys() & (set() if options.wants_mount else _MOUNT_OPTIONS)
    if unused:
        needed = "X-Manifold-Recall" if unused <= _RECALL_OPTIONS else "X-Manifold-Mount or -Recall"
        raise InvalidInput(f"{_header_name(min(unused))} does nothing without {needed}. Add that.")
    return options


def _header_name(field: str) -> str:
    return (PREFIX + field.replace("_", "-")).title()


def _decode(value: bytes, header: str) -> str:
    try:
        return unquote_to_bytes(value.strip()).decode()
    except UnicodeDecodeError:
        raise InvalidInput(f"The header {header} is not UTF-8. Percent-encode it.") from None
