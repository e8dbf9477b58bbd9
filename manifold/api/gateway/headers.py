"""Parse the `X-Manifold-*` request headers."""

from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import unquote_to_bytes

from pydantic import BeforeValidator, ConfigDict, Field

from manifold import limits, validation
from manifold.engines.vllm.engine import Server
from manifold.errors import InvalidInput
from manifold.schemas.base import Label, Record, validated
from manifold.schemas.literals import DeliveryMode, MountMode, Placement
from manifold.schemas.mounts import Mount
from manifold.schemas.scopes import Scope
from manifold.schemas.states import Ref

PREFIX = "x-manifold-"

_RECALL_OPTIONS = {"within", "allow_incomplete"}
_MOUNT_OPTIONS = {"layer", "row", "mode", "positions", "alpha"}
_USER_FIELDS = ("user", "safety_identifier")
_AUTOMATIC = ("auto", "on", "true", "yes", "1")
_OFF = ("off", "false", "no", "none", "0")


def _split_numbers(text: Any) -> Any:
    """Read `0,1,-2` as a list, and leave a word as it is."""
    return text.split(",") if isinstance(text, str) and not text.isalpha() else text


class GatewayOptions(Record):
    """A request's options. Each field is a header: `within` is `X-Manifold-Within`.

    Attributes:
        scope: Whose request it is. The default is the request's `user`, or else its
            `safety_identifier`. Every ref and name is looked up in that scope.
        conversation: The conversation's name. A second root under it starts `NAME~2`.
        resume: A ref, or a compact checkpoint's name, to go on from as a new branch. Send only your
            new messages, and then go on as in any chat. Repeat the header if your client trims its
            history, or to stay on a compact checkpoint.
        checkpoint: `true` saves a checkpoint of the reply. It needs `gateway --model`.
        parent: A ref to record as a parent. It also chooses among the histories that fit. An
            unknown one gives a warning, and the new State is `broken` until it comes.
        name: A name for the new State. One that is invalid or taken gives only a warning.
        reply: A label that ties together several passes for one reply. Use a new one for each
            reply. The passes' States share the reply's parents, and all are parents of the next
            reply.
        mount: A ref to mount for this request.
        recall: `auto` recalls for the user's last message, and `off` recalls nothing. Other text is
            a query to recall for.
        deliver: How recalled sentences reach the model: `state` or `text`. If `state` is not
            possible, they go as text with a warning. That is always so for a text completion, and
            for a response unless its `store` is false.
        within: Recall only from this State and its recorded ancestors.
        allow_incomplete: `true` lets recall mount a State whose ancestry is not fully recorded.
        layer: The block to write to. The default is the State's own.
        row: The rows of a trace to mount, such as `0,1,2`. The default is all of them for `ordered`
            and `prefix`, and otherwise the last.
        mode: `add` or `replace`. The default is `replace` for a prefix, and otherwise `add`.
        positions: `first`, which is the default, `all`, `ordered`, `prefix`, or numbers such as
            `-1,0`.
        alpha: The factor on the rows. The default is 0.5 to add, and 1 to replace.
    """

    model_config = ConfigDict(defer_build=False)

    scope: Scope | None = None
    conversation: Label | None = None
    resume: Label | None = None
    checkpoint: bool = False
    parent: Label | None = None
    name: Label | None = None
    reply: Label | None = None
    mount: Label | None = None
    recall: str | None = None
    deliver: DeliveryMode | None = None
    within: Label | None = None
    allow_incomplete: bool = False
    layer: int | None = None
    row: Annotated[list[int], BeforeValidator(_split_numbers)] | None = None
    mode: MountMode | None = None
    positions: Annotated[Placement | list[int], BeforeValidator(_split_numbers)] = "first"
    alpha: float | None = Field(default=None, allow_inf_nan=False)

    @property
    def wants_mount(self) -> bool:
        """Whether the headers choose a mount: by a ref, or by settings for recall's best State."""
        return self.mount is not None or bool(
            self.model_fields_set & (_MOUNT_OPTIONS | _RECALL_OPTIONS)
        )

    @property
    def wants_memory(self) -> bool:
        """Whether the sentences that answer the request are to be delivered."""
        return self.recall is not None and not self.wants_mount

    @property
    def query(self) -> str | None:
        """What to recall for, or None for the user's last message."""
        return None if str(self.recall).lower() in _AUTOMATIC else self.recall

    @property
    def reads_memory(self) -> bool:
        """Whether something stored is to reach the model."""
        return self.wants_mount or self.wants_memory or self.resume is not None

    def require_possible(self, server: Server) -> None:
        """Raise InvalidInput, with the cure, if the engine cannot mount where the headers say."""
        placements = server.capabilities.placements
        if self.wants_mount and not server.capabilities.can_mount(self.positions, 0):
            listed = " or ".join(f"`{placement}`" for placement in placements)
            raise InvalidInput(
                f"This engine mounts one row, at {listed} positions. For more, run the model with "
                "`manifold gateway --model` or `manifold generate --model`."
                if placements
                else server.refusal.format("mount a State")
            )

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
                known = ", ".join(map(header_name, GatewayOptions.model_fields))
                raise InvalidInput(
                    f"The header {validation.quoted(header)} is unknown or repeated. The gateway "
                    f"takes one each of: {known}."
                )
            given[field] = _decode(value, header)
    if given.get("recall", "").lower() in _OFF:
        # A client that sends its settings with every request can switch recall off for one.
        idle = {
            "recall",
            "deliver",
            *_RECALL_OPTIONS,
            *(() if "mount" in given else _MOUNT_OPTIONS),
        }
        given = {field: text for field, text in given.items() if field not in idle}
    options = validated(GatewayOptions, **given)
    if options.mount and options.recall:
        raise InvalidInput("Send X-Manifold-Mount or X-Manifold-Recall, not both.")
    unused = given.keys() & (set() if options.recall else {*_RECALL_OPTIONS, "deliver"})
    unused |= given.keys() & (set() if options.mount or options.recall else _MOUNT_OPTIONS)
    if unused:
        needed = "X-Manifold-Mount or -Recall" if unused & _MOUNT_OPTIONS else "X-Manifold-Recall"
        raise InvalidInput(f"{header_name(min(unused))} does nothing without {needed}. Add that.")
    if options.deliver and options.wants_mount:
        chosen = header_name(min(given.keys() & (_MOUNT_OPTIONS | _RECALL_OPTIONS)))
        raise InvalidInput(f"{chosen} chooses a mount, so leave out X-Manifold-Deliver, or that.")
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


def header_name(field: str) -> str:
    return (PREFIX + field.replace("_", "-")).title()


def _decode(value: bytes, header: str) -> str:
    try:
        return unquote_to_bytes(value.strip()).decode()
    except UnicodeDecodeError:
        raise InvalidInput(f"The header {header} is not UTF-8. Percent-encode it.") from None
