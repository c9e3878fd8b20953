"""`ltx_kernels.blockwise.linear`"""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

import neve
from neve.compat.ltx_kernels.blockwise.functional import fp6_unpack
from neve.compat.ltx_kernels.blockwise.triton_ops import blockwise_quantize_triton
from neve.compat.operands import GROUP, TILE, scaled
from neve.compat.refusals import refuse
from neve.ops.quant.formats import data_layout, scale_layout_of


def fp8_gemm_nt_sm90(
    a: Sequence[Tensor], b: Sequence[Tensor], d: Tensor, bias: Tensor | None = None, c: Tensor | None = None,
    num_sms: int = 132,
) -> None:  # fmt: skip
    refuse(c=c)
    neve.linear(scaled("a", a[0], a[1], GROUP), scaled("b", b[0], b[1], TILE), bias=bias, out=d)


def fp8_gemm_nt_sm89(
    a: Sequence[Tensor], b: Sequence[Tensor], d: Tensor, bias: Tensor | None = None, use_fast_accum: bool = True
) -> None:
    """Sums are in float32 either way."""
    fp8_gemm_nt_sm90(a, b, d, bias)


class BlockwiseFP8Linear(nn.Module):
    _format = "fp8"
    bias: nn.Parameter | None

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        """`dtype` is not used, as in ltx-kernels: the bias and the scales are float32."""
        super().__init__()
        self.in_features, self.out_features, shape = in_features, out_features, (out_features, in_features)
        codes, scales = (
            data_layout("the weight", shape, self._format),
            scale_layout_of(shape, self._format, TILE, "row"),
        )
        self.weight = _frozen(torch.empty(codes.shape, dtype=getattr(torch, codes.dtype), device=device))
        self.weight_scale = _frozen(torch.ones(scales.shape, dtype=torch.float32, device=device))
        offsets = _frozen(torch.zeros(out_features, dtype=torch.float32, device=device)) if bias else None
        self.register_parameter("bias", offsets)

    @classmethod
    def from_linear(cls, linear: nn.Linear, transform_weights: bool = True) -> Self:
        layer = cls(linear.in_features, linear.out_features, linear.bias is not None, device=linear.weight.device)
        if transform_weights:
            weight = neve.quantize(linear.weight.detach(), cls._format, block=TILE)
            layer.weight.data, layer.weight_scale.data = weight.data, weight.scale
        if layer.bias is not None:
            layer.bias.data = linear.bias.detach().float()
        return layer

    @property
    def fp8weight(self) -> Tensor:
        return self.weight

    def forward(self, x: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        codes = x[0] if isinstance(x, tuple) else x
        codes, scales = x if isinstance(x, tuple) and codes.itemsize == 1 else blockwise_quantize_triton(codes)
        out = codes.new_empty((*codes.shape[:-1], self.out_features), dtype=torch.bfloat16)
        rows = codes.reshape(-1, self.in_features), scales
        fp8_gemm_nt_sm90(rows, (self.fp8weight, self.weight_scale), out.view(-1, self.out_features), self.bias)
        return out


class BlockwiseFP6Linear(BlockwiseFP8Linear):
    _format = "fp6"

    @property
    def fp8weight(self) -> Tensor:
        return fp6_unpack(self.weight, self.in_features).view(torch.float8_e4m3fn)


def _frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)
