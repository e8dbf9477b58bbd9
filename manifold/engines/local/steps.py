"""Where each request's positions lie in the [batch, columns] of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Step:
    """Both maps are by batch row. A request that has finished is in neither."""

    columns: dict[int, dict[int, int]]
    """Each position's column, in rising order."""
    placeholders: dict[int, range] = field(default_factory=dict)
    device: torch.device = field(kw_only=True)


class Cells:
    """Some (row, column) pairs of a step, put on the device once for all the layers."""

    def __init__(self, pairs: Sequence[tuple[int, int]], device: torch.device) -> None:
        self.rows = [row for row, _ in pairs]
        self._index = torch.tensor(list(zip(*pairs, strict=True)), device=device).unbind()
        self._device = device
        self._are_first_of_each = list(pairs) == [(row, 0) for row in range(len(pairs))]

    def copy_of(self, residuals: Tensor) -> Tensor:
        """[cells, width]. Of a decode step, usually all is wanted, and a copy beats a gather."""
        if self._are_first_of_each and residuals.shape[:2] == (len(self.rows), 1):
            return residuals.clone().squeeze_(1)
        return residuals[self.index(residuals)]

    def index(self, residuals: Tensor) -> tuple[Tensor, ...]:
        if residuals.device == self._device:
            return self._index
        # A large model's layers can lie on several devices.
        return tuple(part.to(residuals.device) for part in self._index)
