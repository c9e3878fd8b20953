"""More calls of the operators whose kernels depend most on the GPU: in each format, and at each head width."""

import functools

import torch
from torch import Tensor

import neve
from neve.check.samples import attention
from neve.check.samples.draws import Tensors, integers, randn
from neve.check.samples.sample import Sample

# A format and its block. None is 16 bits.
_Side = tuple[str, tuple[int, int] | None] | None
_ROW, _GROUP = (1, -1), (1, 128)
_PAIRS: dict[str, tuple[_Side, _Side]] = {
    "FP8 by tensor": (("fp8", None), ("fp8", None)),
    "FP8 by row": (("fp8", _ROW), ("fp8", _ROW)),
    "INT8": (("int8", _ROW), ("int8", _ROW)),
    "MXFP8": (("mxfp8", None), ("mxfp8", None)),
    "NVFP4": (("nvfp4", None), ("nvfp4", None)),
    "MXFP4": (("mxfp4", None), ("mxfp4", None)),
    "W8A16": (None, ("fp8", _ROW)),
    "W4A16": (None, ("int4", _GROUP)),
    "W4A8": (("fp8", _ROW), ("int4", _GROUP)),
}


def _dense(tokens: int) -> Tensors:
    return {"x": randn(tokens, 256), "w": randn(400, 256) / 32, "bias": randn(400)}


def _grouped(tokens: int) -> Tensors:
    """The second segment is empty, and the first and last rows are nobody's."""
    offsets = torch.tensor([1, tokens // 2, tokens // 2, 3 * tokens - 1], dtype=torch.int32)
    return {"x": randn(3 * tokens, 256), "w": randn(3, 400, 256) / 32, "bias": randn(3, 400), "offsets": offsets}


def _multiply(sides: tuple[_Side, _Side], x: Tensor, w: Tensor, bias: Tensor, offsets: Tensor | None = None) -> Tensor:
    left, right = (
        y if side is None else neve.quantize(y, side[0], block=side[1]) for y, side in zip((x, w), sides, strict=True)
    )
    right = neve.pack_weight(right) if isinstance(right, neve.Quantized) else right
    if offsets is None:
        return neve.linear(left, right, bias=bias, out_dtype=x.dtype)
    return neve.grouped_linear(left, right, offsets, bias=bias, out_dtype=x.dtype)


def _decoding(width: int, tokens: int) -> Tensors:
    caches = {name: randn(41, 16, 2, width) for name in ("k_cache", "v_cache")}
    lengths = {"page_table": integers(0, 41, tokens, 30), "kv_lens": integers(1, 480, tokens)}
    return {"q": randn(tokens, 8, width), **caches, **lengths}


def _prompt(width: int, tokens: int) -> Tensors:
    return {name: randn(1, tokens, heads, width) for name, heads in (("q", 4), ("k", 2), ("v", 2))}


def _fp8_cache(tokens: int) -> Tensors:
    return {
        name: x.to(torch.float8_e4m3fn) if name.endswith("cache") else x for name, x in attention.paged(tokens).items()
    }


def _gradients(**inputs: Tensor) -> tuple[Tensor, ...]:
    q, k, v = (x.detach().requires_grad_() for x in inputs.values())
    out = neve.attention(q, k, v)
    return torch.autograd.grad(out, (q, k, v), q.detach() / 2)


SAMPLES = [
    *(
        Sample(operator, draw, call=functools.partial(_multiply, sides), form=form)
        for operator, draw in (("linear", _dense), ("grouped_linear", _grouped))
        for form, sides in _PAIRS.items()
    ),
    *(
        Sample(operator, functools.partial(draw, width), form=f"heads of {width}")
        for operator, draw in (("attention", _prompt), ("paged_attention", _decoding))
        for width in (64, 128, 256)
    ),
    Sample("attention", functools.partial(_prompt, 128), call=_gradients, form="gradients"),
    Sample("paged_attention", _fp8_cache, form="FP8 cache"),
]
