"""Mounts as data in buffers of one size, so that a compiled graph serves any of them, or none."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from manifold.engines.local.decoder import Decoder
from manifold.engines.local.steps import Step
from manifold.engines.local.writes import Mount, sources
from manifold.schemas.errors import TooLarge

_SLOTS = 4
_ROWS = 2048
_NO_ROW = -1


class MountBuffers(nn.Module):
    """A slot for each mount. `forward` never branches on them, so a graph has nothing to guard."""

    def __init__(self, decoder: Decoder, batch_size: int) -> None:
        super().__init__()
        wide = torch.promote_types(decoder.dtype, torch.float32)
        self.rows = nn.Buffer(torch.zeros(_ROWS, decoder.width, dtype=wide))
        self.layers = nn.Buffer(torch.zeros(_SLOTS, dtype=torch.long))
        self.replaces = nn.Buffer(torch.zeros(_SLOTS, dtype=torch.bool))
        self.counts = nn.Buffer(torch.zeros(_SLOTS, batch_size, dtype=torch.long))
        self.to(decoder.device)

    def load(self, mounts: Sequence[Mount]) -> None:
        self.counts.zero_()
        start = 0
        for slot, mount in enumerate(mounts):
            self.rows[start : start + len(mount.rows)] = mount.rows
            self.layers[slot], self.replaces[slot] = mount.layer, mount.mode == "replace"
            start += len(mount.rows)

    def targets(self, mounts: Sequence[Mount], step: Step, shape: Sequence[int]) -> Tensor:
        """[slots, batch, columns]: which of the loaded rows goes where in this step."""
        targets = torch.full((_SLOTS, *shape), _NO_ROW)
        start = 0
        for slot, (mount, found) in enumerate(zip(mounts, sources(mounts, step), strict=True)):
            if found:
                requests, columns = zip(*found, strict=True)
                targets[slot, requests, columns] = start + torch.tensor(list(found.values()))
            start += len(mount.rows)
        return targets.to(step.device)

    def forward(self, residuals: Tensor, layer: Tensor, targets: Tensor) -> Tensor:
        # The one mask both writes and counts.
        hits = (targets != _NO_ROW) & (self.layers == layer)[:, None, None]
        for slot in range(_SLOTS):
            rows = self.rows[targets[slot].clamp(min=0)].to(residuals.dtype)
            written = torch.where(self.replaces[slot], rows, residuals + rows)
            # Selected, not multiplied by zero, so that every other cell keeps its bits.
            residuals = torch.where(hits[slot, :, :, None], written, residuals)
        self.counts[:, : len(residuals)] += hits.sum(2)
        return residuals


def require_room(mounts: Sequence[Mount]) -> None:
    rows = sum(len(mount.rows) for mount in mounts)
    if len(mounts) > _SLOTS or rows > _ROWS:
        raise TooLarge(
            f"A compiled engine holds {_SLOTS} mounts and {_ROWS:,} rows in all, and this job has "
            f"{len(mounts):,} and {rows:,}. Mount less, or make the engine without compile."
        )
