"""Records of a mount: what is asked for, the engine's report, and the stored receipt."""

import math
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from numbers import Real
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from manifold import limits, validation
from manifold.errors import Incompatible, InvalidInput, NoAncestry, Unverified
from manifold.schemas import uncertainty
from manifold.schemas.adapters import Adapter, AdapterCard
from manifold.schemas.base import FailFastList, Label, Layer, ModelString, Record
from manifold.schemas.literals import MountMode, Placement
from manifold.schemas.recall import MountPlan, Offer
from manifold.schemas.states import Ref, State, ref_text, row_numbers

DEFAULT_ALPHA = {"add": 0.5, "replace": 1.0}
_MOUNT_OPTIONS = ("layer", "mode", "positions", "alpha", "rows")
_ADAPTER_DESCRIPTION = "A fitted adapter's name, if that was mounted; `source` is then its id."

_Counter = Annotated[
    int, BeforeValidator(lambda n: validation.whole_number(n, "A count", 0, 2**53))
]


class MountSettings(Record):
    """A mount's settings, with every default filled in."""

    source: str = Field(description="The mounted State's id.")
    layer: int = Field(description="The block whose output is written.")
    mode: MountMode = Field(description="Whether the row is added to the residual or replaces it.")
    positions: Placement | list[int] = Field(description="Where; 0 is the last prompt token.")
    alpha: float = Field(description="The factor on the mounted rows.")
    rows: list[int] | None = Field(description="The source's rows that are used; null for all.")

    def expected_writes(self, source: State, sampled: int | None) -> int | None:
        """Return what the counter must show for one request that sampled `sampled` positions."""
        if isinstance(self.positions, list):
            return len(self.positions)
        if self.positions in ("ordered", "prefix"):
            return source.rows if self.rows is None else len(self.rows)
        return 1 if self.positions == "first" else sampled

    def require_consecutive(self, source: State) -> None:
        """Raise Incompatible if this mounts several rows of a trace that skips or repeats some."""
        rows = source.rows if self.rows is None else len(self.rows)
        if rows > 1 and source.uncertainty in uncertainty.NOT_CONSECUTIVE:
            raise Incompatible(
                f"{source} skips or repeats tokens, so only one of its rows can be mounted. "
                f"{uncertainty.MEANINGS[source.uncertainty]} {uncertainty.CURE}"
            )


@dataclass(frozen=True)
class Mount:
    """A State to write into a running model, with the settings for it. Pass it to `generate`.

    The settings are checked when the mount is used, and it lasts for that one call.

    Only the blocks after a prefix's layer read its rows, so a prefix at the last layer does no more
    than its placeholders do.

    Args:
        source: The State, or a ref to it.
        layer: The block whose output is written. The default is the source's own layer.
        mode: `add` gives residual + alpha * row, and `replace` gives alpha * row. The default is
            `replace` for a prefix, and otherwise `add`.
        positions: `first` (the last prompt token), `all` (every sampled position), `ordered` (a
            trace, a row for each step), `prefix` (a trace, over placeholders before the prompt),
            or a list of positions in which 0 is the last prompt token.
        alpha: The factor on the rows. The default is 0.5 to add, and 1 to replace.
        rows: The rows of a trace to use. The default is all of them for `ordered` and `prefix`,
            and otherwise the last. A list of positions takes one row, or a row for each.
    """

    source: Ref
    _: KW_ONLY
    layer: int | None = None
    mode: MountMode | None = None
    positions: Placement | Sequence[int] = "first"
    alpha: float | None = None
    rows: int | slice | Sequence[int] | None = None

    def resolve(self, source: State) -> MountSettings:
        """Check the settings against the source, and fill in their defaults.

        Args:
            source: The State that `self.source` refers to.

        Returns:
            The settings as a receipt records them.

        Raises:
            Incompatible: The source was taken after the final norm.
            InvalidInput: A setting is malformed, or the rows do not fit the positions.
        """
        if source.site != "residual":
            raise Incompatible(
                f"{source} was taken after the final norm, so it is no residual. Mount a State "
                "that was captured at a block's output."
            )
        positions = self._checked_positions()
        default_mode = "replace" if positions == "prefix" else "add"
        mode = validation.one_of(self.mode or default_mode, MountMode, "mount mode")
        alpha = DEFAULT_ALPHA[mode] if self.alpha is None else self.alpha
        if not isinstance(alpha, Real) or not math.isfinite(alpha):
            raise InvalidInput(f"alpha must be a finite number, not {validation.quoted(alpha)}.")
        return MountSettings(
            source=source.id,
            layer=source.layer if self.layer is None else validation.layer_number(self.layer),
            mode=mode,
            positions=positions,
            alpha=float(alpha),
            rows=self._checked_rows(source, positions),
        )

    def _checked_positions(self) -> Any:
        if isinstance(self.positions, str) or not isinstance(self.positions, Iterable):
            return validation.one_of(self.positions, Placement, "choice of positions")
        chosen = [validation.whole_number(p, "A position", -(2**31), 2**31) for p in self.positions]
        if not chosen or len(set(chosen)) < len(chosen):
            raise InvalidInput(
                f"The positions {validation.quoted(chosen)} are none, or repeat. List each once."
            )
        return chosen

    def _checked_rows(self, source: State, positions: Placement | list[int]) -> list[int] | None:
        takes_a_trace = positions in ("ordered", "prefix")
        if self.rows is None:
            return None if takes_a_trace or source.rows == 1 else [source.rows - 1]
        rows = row_numbers(source, self.rows)
        fitting = (1, len(positions)) if isinstance(positions, list) else (1,)
        if not rows or not (takes_a_trace or len(rows) in fitting):
            raise InvalidInput(
                f"{validation.counted(len(rows), 'row')} of {source} cannot be mounted at "
                f"{validation.quoted(positions)}. Pick one row, or one for each chosen position, "
                "or mount a trace as `ordered` or `prefix`."
            )
        return rows


Mountable = Mount | MountPlan | Offer | Ref
Mounts = Mountable | Adapter | Iterable[Mountable | Adapter]


def split_mounts(mounts: Mounts) -> tuple[list[Mount], list[Adapter]]:
    """Split `generate`'s `mount` argument into mounts of States and fitted adapters."""
    is_many = isinstance(mounts, Iterable) and not isinstance(mounts, str | Record)
    given: Any = mounts if is_many else [mounts]
    listed = list(given)
    adapters = [each for each in listed if isinstance(each, Adapter)]
    return [_as_mount(each) for each in listed if not isinstance(each, Adapter)], adapters


def _as_mount(given: Mountable | None) -> Mount:
    """Convert an offer, a plan or a ref to a Mount. A bare ref takes the default settings."""
    if given is None:
        raise InvalidInput(
            "The mount is None, as is that of an offer without a plan, whose `reason` says why. "
            "To run unmounted, leave the argument out."
        )
    if isinstance(named := getattr(given, "source", given), AdapterCard):
        raise InvalidInput(
            f"The adapter {named} mounts with no settings. Pass what manifold.adapters.get gives, "
            "without a Mount around it."
        )
    if isinstance(given, Offer):
        if given.mount is None:
            raise NoAncestry(f"{given.state} has no mount plan. {given.reason}")
        given = given.mount
    if isinstance(given, MountPlan):
        settings = given.model_dump(include={"layer", "mode", "positions", "alpha"})
        return Mount(given.source, rows=given.rows or given.row, **settings)
    return given if isinstance(given, Mount) else Mount(ref_text(given))


class MountReport(Record):
    """What an engine says of one mount. The store works out whether that verifies it."""

    model_config = ConfigDict(extra="forbid", defer_build=False)

    id: Label = Field(
        default_factory=lambda: uuid.uuid4().hex, description="Give one to make a retry safe."
    )
    source: Annotated[str, BeforeValidator(ref_text)]
    model: ModelString = Field(description="The model that the engine runs.")
    engine: Label = Field(description="Any words that tell which engine it was.")
    request_ids: list[Label] = Field(
        max_length=limits.PROMPTS, description="The requests that ran under the mount."
    )
    counted: _Counter | None = Field(description="The engine's counter, over all those requests.")
    expected: _Counter | None = Field(
        default=None, description="Needed for `all`: the number of sampled positions."
    )
    layer: Layer | None = None
    mode: MountMode = "add"
    positions: Placement | FailFastList[int] = "first"
    alpha: float = Field(allow_inf_nan=False)
    rows: FailFastList[int] | None = None
    doubt: Label | None = Field(default=None, description="Why the count proves nothing, if so.")
    warnings: list[Label] = Field(default=[], max_length=100)
    adapter: Label | None = Field(default=None, description=_ADAPTER_DESCRIPTION)

    def mount(self) -> Mount:
        """Return the mount that is reported."""
        return Mount(self.source, **{name: getattr(self, name) for name in _MOUNT_OPTIONS})

    def shortfall(self) -> str | None:
        """Return why the mount is not verified, or None if it is."""
        if self.doubt:
            return self.doubt
        if self.counted is None:
            return "The engine gave no count, and its 200 is no proof. Upgrade the engine."
        if not self.request_ids:
            return "No request is named as having run under it. Give their ids."
        if not self.expected:
            return (
                "The engine did not say how many positions it sampled, so its count cannot be "
                "checked. Have it report usage or token ids."
            )
        if self.counted == self.expected:
            return None
        seen = f"The engine counted {self.counted:,} of {self.expected:,} expected applications"
        if self.adapter:
            return f"{seen}. Give the engine an uncompiled model that calls that module once."
        if self.counted > self.expected:
            return (
                f"{seen}, so another client's request took the mount too. Send all traffic "
                "through the gateway, or keep the engine to yourself."
            )
        # Each placement fails in its own way, and vLLM has only `first` and `all`.
        needed = tokens_needed(self.positions, self.expected // len(self.request_ids))
        if needed > 1:
            return (
                f"{seen}: the reply ended before position {needed - 1:,}. Raise min_tokens to "
                f"{needed:,}, and see that no stop text or full context ends it sooner."
            )
        if self.counted or self.positions not in ("first", "all"):
            return f"{seen}, so it passed over some positions. Check its log."
        return (
            f"{seen}. vLLM accepts a mount and ignores it under CUDA graphs; start it with "
            "--signal-inject-from, which makes it run eagerly."
        )


def tokens_needed(positions: Placement | Sequence[int], writes: int) -> int:
    """Return the length of the shortest reply in which a mount makes all its writes."""
    if isinstance(positions, str):
        return writes if positions == "ordered" else 1
    return max([0, *positions]) + 1


class Receipt(MountSettings):
    """The record of one mount. Only a verified one makes `mount` edges."""

    id: str = Field(description="The receipt's own id.")
    time: datetime = Field(description="When it was stored.")
    model: str = Field(description="The model that the engine ran.")
    engine: str = Field(description="Which engine it was.")
    reported: bool = Field(description="It was sent to the store, which did not see the engine.")
    request_ids: list[str] = Field(description="The requests that ran under the mount.")
    expected: int | None = Field(description="The writes that were due, over all those requests.")
    counted: int | None = Field(description="The writes that the engine counted.")
    verified: bool = Field(description="The count proves the mount.")
    reason: str | None = Field(description="Why it is not verified.")
    warnings: list[str] = Field(description="What may limit the mount's effect, or its proof.")
    children: list[str] = Field(description="Those requests' States now, less memory traces.")
    adapter: str | None = Field(default=None, description=_ADAPTER_DESCRIPTION)


def require_verified(receipts: Iterable[Receipt]) -> None:
    """Raise Unverified if any of the receipts is not verified."""
    if failed := [receipt for receipt in receipts if not receipt.verified]:
        raise unverified(failed[0].source, str(failed[0].reason), [each.id for each in failed])


def unverified(source: str, reason: str, receipts: list[str]) -> Unverified:
    """Return the error for a mount that its count does not prove."""
    return Unverified(
        f"The mount of {source[:8]} is not verified. {reason} What was captured is kept, with no "
        f"mount edge (receipt {receipts[0][:8]}).",
        receipts,
    )


def last_block_warning(layer: int) -> str:
    return (
        f"Layer {layer} is the last block. A write after it reaches no KV cache, so it can change "
        "only that step's token."
    )
