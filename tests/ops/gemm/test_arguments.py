"""What `linear` refuses, and the type of its result."""

import dataclasses

import pytest
import torch

import neve
from tests.support.products import BF16, BLOCK, FP16, FP32, GROUP, INT4, on

pytestmark = pytest.mark.curated


def plain(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def fp8(*shape, block=None):
    return neve.quantize(plain(*shape), "fp8", block=block)


def changed(operand, **fields):
    return dataclasses.replace(operand, **fields)


X, W = plain(4, 256), plain(200, 256)
BLOCKS, PACKED = fp8(200, 256, block=BLOCK), INT4.exact(200, 256)[0]
UNPACKED, NVFP4 = neve.quantize(W, "int4", block=GROUP), neve.quantize(W, "nvfp4")
MALFORMED = {
    r"same K, but their shapes are \[4, 256\] and \[256, 200\]": (X, plain(256, 200), {}),
    r"same K, but their shapes are \[4, 128\] and \[200, 256\]": (plain(4, 128), PACKED, {}),
    r"w must be \[N, K\] or \[G, N, K\]": (X, plain(256), {}),
    r"x must be \[3, M, 256\]": (plain(2, 4, 256), plain(3, 200, 256), {}),
    r"x must be \[4, M, 256\]": (X, plain(4, 200, 256), {}),
    "w must be bfloat16, like x, not float16": (X, W.half(), {}),
    "w must be .* or a Quantized with its scales, not float8_e4m3fn": (X, BLOCKS.data, {}),
    "w must be a tensor, not tuple": (X, (BLOCKS.data, BLOCKS.scale), {}),
    "last dimension of w must be contiguous": (X, plain(256, 200).T, {}),
    r"w.scale must have shape \[2, 2\] \(row scales .* \(128, 128\)\), not \[1, 2\]": (
        X, changed(BLOCKS, scale=BLOCKS.scale[:1]), {},
    ),
    r"x.scale must have shape \[4, 2\]": (changed(fp8(4, 256, block=GROUP), scale=torch.ones(2, 4)), BLOCKS, {}),
    r"w.scale must have shape \[2, 200\] \(packed": (X, changed(PACKED, scale=PACKED.scale.T), {}),
    r"w.scale must have shape \[256, 16\] \(swizzled": (X, changed(NVFP4, scale_layout="swizzled"), {}),
    "w.scale must be float32, not int32": (X, changed(BLOCKS, scale=BLOCKS.scale.int()), {}),
    "w.scale must be a tensor, not None": (X, changed(BLOCKS, scale=None), {}),
    "w.data must be int8, not float8_e4m3fn": (X, changed(BLOCKS, format="int8"), {}),
    r"w.zeros must have shape \[200, 2\]": (X, changed(UNPACKED, zeros=plain(2, 200, dtype=torch.uint8)), {}),
    r"bias must have shape \[200\]": (X, W, {"bias": plain(4, 200)}),
    r"out must have shape \[4, 200\]": (X, W, {"out": plain(200, 4)}),
    "out must be float32, not bfloat16": (X, W, {"out": plain(4, 200), "out_dtype": FP32}),
    "out_dtype must be .* not int32": (X, W, {"out_dtype": torch.int32}),
    "out_dtype must be a torch.dtype": (X, W, {"out_dtype": "float16"}),
}  # fmt: skip
UNSERVED = {
    "K is 1000; .* multiple of 16 for w in fp8": (fp8(3, 1000), fp8(8, 1000), {}),
    "K is 48; .* multiple of 32 for w in nvfp4": (plain(3, 48), neve.quantize(plain(8, 48), "nvfp4"), {}),
    "K is 1001; .* multiple of 8 for w in bfloat16": (plain(3, 1001), plain(8, 1001), {"batch_invariant": True}),
    "K is 12; .* multiple of 8": (plain(3, 12), plain(8, 12), {"out_dtype": FP32}),
    "x is float32; on a GPU it must be bfloat16 or float16": (X.float(), BLOCKS, {}),
    "out_dtype is float64": (X, W, {"out_dtype": torch.float64}),
    "a block is 24 wide": (X, fp8(8, 256, block=(1, 24)), {}),
}


@pytest.mark.parametrize("message", MALFORMED)
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_a_malformed_call_is_told_what_was_expected(message, where):
    x, w, options = on(where, MALFORMED[message])
    with pytest.raises((TypeError, ValueError), match=message):
        neve.linear(x, w, **options)


@pytest.mark.parametrize("message", UNSERVED)
def test_what_only_the_cpu_serves(message):
    x, w, options = UNSERVED[message]
    assert (neve.linear(x, w, **options) == 0).all()
    with pytest.raises(neve.UnsupportedError, match=message):
        neve.linear(*on("meta", (x, w)), **options)


def test_the_dtype_of_the_result():
    assert neve.linear(X.half(), BLOCKS).dtype == neve.linear(fp8(4, 256), W.half()).dtype == FP16
    assert neve.linear(fp8(4, 256), BLOCKS).dtype == BF16
    out = plain(4, 200, dtype=FP32)
    assert neve.linear(X, W, out=out) is out and neve.linear(X, W, out_dtype=FP32).dtype == FP32
