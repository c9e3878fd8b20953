"""The grouped kernel's call, for every op that is made of it."""

from typing import NamedTuple

import torch
from torch import Tensor

from neve.ops.gemm import grouped_plan
from neve.ops.gemm.forms import Forms
from neve.ops.gemm.kernels import GROUPED_LINEAR
from neve.ops.gemm.operand import Operand

# In the order of `Gating` in grouped_schedule.cuh.
UNGATED, HALVES, INTERLEAVED = range(3)


class Rows(NamedTuple):
    """The segments. Without offsets each row is one."""

    offsets: Tensor | None = None
    lens: Tensor | None = None
    weight_ids: Tensor | None = None
    order: Tensor | None = None
    slots_per_token: int = 0
    """If not 0, row i is gathered from `x[order[i] // slots_per_token]`."""


class Finish(NamedTuple):
    """What becomes of the sums."""

    scatters: bool = False
    """Row i goes to `out[order[i]]`."""
    accumulates: bool = False
    clears: bool = False
    """Rows that no segment owns become zeros."""
    activation: int = 0
    limit: float = 0.0
    factor: float = 1.0


class GroupedProduct:
    """For operands of one signature, whose `rows` rows fall into `segments` segments."""

    def __init__(
        self, x: Operand, w: Operand, out_dtype: torch.dtype, rows: int, segments: int, *, gating: int = UNGATED
    ) -> None:
        self._forms, self._gating = Forms(x, w, out_dtype), gating
        self._function, features = self._forms.load(GROUPED_LINEAR), w.data.shape[1]
        self._tiling = grouped_plan.choose_tiling(
            rows, segments, features, w.depth, gating != UNGATED, self._forms.variant, self._forms.card
        )

    def __call__(self, x: Operand, w: Operand, bias: Tensor | None, out: Tensor, rows: Rows, finish: Finish) -> None:
        tensors, constants = self._forms.arguments(*self._forms.bring(x, w))
        self._function(
            *tensors, bias, *rows[:4], out, *constants, rows.slots_per_token, *finish[:3],
            self._gating, *finish[3:], *self._tiling,
        )  # fmt: skip
