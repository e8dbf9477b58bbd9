"""Parse the `X-Manifold-*` request headers."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from pydantic import ConfigDict, Field

from manifold import limits, validation
from manifold.errors import InvalidInput
from manifold.schemas.base import Label, Record, validated
from manifold.schemas.literals import MountMode, MountPositions
from manifold.schemas.mounts import Mount
from manifold.schemas.scopes import Scope
from manifold.schemas.states import Ref

PREFIX = "x-manifold-"

_RECALL_OPTIONS = {"within", "allow_incomplete"}
_MOUNT_OPTIONS = {"layer", "row", "mode", "positions", "alpha"}
_USER_FIELDS = ("user", "safety_identifier")


class GatewayOptions(Record):
    """A request's options. Each field is a header: `within` is `X-Manifold-Within`."""

    model_config = ConfigDict(defer_build=False)

    scope: Scope | None = None
    conversation: Label | None = None
    resume: Label | None = None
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

    @property
    def reads_memory(self) -> bool:
        """Whether something stored is to reach the model."""
        return self.wants_mount or self.resume is not None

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
        if header == f"{PREFIX}scope" and not value.strip():
            raise InvalidInput("X-Manifold-Scope is empty. Name a scope, or leave the header out.")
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


def with_user_scope(
    options: GatewayOptions, request: Mapping[str, Any]
) -> tuple[GatewayOptions, list[str]]:
    """Take the scope from the request's `user`, unless a header gave one. Also returns warnings.

    Raises InvalidInput for a `user` that cannot be a scope. Some clients always send an empty one,
    so that is refused only where the request would read what others said.
    """
    given = {field: request[field] for field in _USER_FIELDS if request.get(field) is not None}
    if options.scope is not None or not given:
        return options, []
    for field, user in given.items():
        if user == "":
            continue
        try:
            scope = validation.label(str(user) if type(user) is int else user, field)
        except InvalidInput:
            raise InvalidInput(
                f"The request's `{field}` is its scope, and cannot be {validation.quoted(user)}. "
                f"Give text of up to {limits.LABEL_LENGTH:,} characters, or X-Manifold-Scope."
            ) from None
        return options.model_copy(update={"scope": scope}), []
    problem = f"The request's `{next(iter(given))}` is empty, so it has no scope."
    if options.reads_memory:
        raise InvalidInput(f"{problem} Name the user, or leave the field out.")
    return options, [problem]


def _header_name(field: str) -> str:
    return (PREFIX + field.replace("_", "-")).title()


def _decode(value: bytes, header: str) -> str:
    try:
        return unquote_to_bytes(value.strip()).decode()
    except UnicodeDecodeError:
        raise InvalidInput(f"The header {header} is not UTF-8. Percent-encode it.") from None
