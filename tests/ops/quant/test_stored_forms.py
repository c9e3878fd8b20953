"""Codes and scales in the dtypes, shapes and conventions in which checkpoints store them."""

import subprocess
import sys

import pytest
import torch

import neve
from neve import Quantized
from tests.support.memory import assert_same_bits


def values(x):
    return neve.dequantize(x, dtype=torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.float8_e8m0fnu], ids=str)
@pytest.mark.parametrize(
    ("block", "shape"),
    [(None, ()), (None, (1,)), (None, (1, 1)), ((1, -1), (256,)), ((1, -1), (256, 1)), ((128, 128), (2, 1, 3, 1))],
    ids=str,
)
def test_scales(device, dtype, block, shape):
    w = neve.quantize(torch.randn(256, 384, device=device) * 100, "fp8", block=block, pow2=True)
    stored = Quantized(w.data.view(torch.uint8), w.scale.to(dtype).view(shape), format="fp8", block=block)
    assert_same_bits([values(stored), stored.scale.flatten()], [values(w), w.scale.flatten()])


def test_a_converted_scale_cannot_be_written_to():
    w = neve.quantize(x := torch.randn(4, 32), "fp8", block=(1, -1))
    with pytest.raises(TypeError, match=r"out\.scale must be float32"):
        neve.quantize(x, "fp8", block=(1, -1), out=Quantized(w.data, w.scale.half(), format="fp8", block=(1, -1)))


def test_gpt_oss_blocks_and_fp4_held_as_int8(device):
    w = neve.quantize(torch.randn(3, 8, 96, device=device), "mxfp4")
    blocks, scales = w.data.view(3, 8, 3, 16), w.scale.view(torch.uint8)
    for stored in (
        Quantized(blocks, scales, format="mxfp4"),
        Quantized(w.data.view(torch.int8), w.scale, format="mxfp4"),
        Quantized.from_checkpoint("mxfp4", blocks, scales),
    ):
        assert_same_bits(values(stored), values(w))


def test_each_convention_for_nvfp4s_global_scale_has_a_name():
    w = neve.quantize(torch.randn(8, 64), "nvfp4", scale=2.0**-12)
    for layout, stored in (("modelopt-nvfp4", 2.0**-12), ("compressed-tensors-nvfp4", 2.0**12)):
        read = Quantized.from_checkpoint(layout, w.data, w.scale, global_scale=torch.tensor([stored]))
        assert_same_bits(values(read), values(w))
        with pytest.raises(ValueError, match="global_scale must be given"):
            Quantized.from_checkpoint(layout, w.data, w.scale)


@pytest.mark.parametrize("group", [256, 128])
def test_8_bit_words_are_never_read_as_4_bit_ones(group):
    w = neve.quantize(torch.randn(256, 256), "int8", block=(1, group))
    words = (w.data.int() + 128).to(torch.uint8).view(torch.int32)
    read = Quantized.from_checkpoint("compressed-tensors", words, w.scale, shape=torch.tensor([256, 256]))
    assert_same_bits(values(read), values(w))
    for layout, tensors in (("compressed-tensors", (words, w.scale)), ("gptq", (words.T, w.scale.T))):
        with pytest.raises(ValueError, match="seems to hold codes of 8 bits"):
            Quantized.from_checkpoint(layout, *tensors)
    with pytest.raises(ValueError, match=r"shape is \[256, 300\]"):
        Quantized.from_checkpoint("compressed-tensors", words, w.scale, shape=(256, 300))


@pytest.mark.parametrize("imports", ["import neve, torch", "import torch, neve"])
def test_a_saved_one_opens_with_torchs_defaults(tmp_path, imports):
    w = neve.pack_weight(neve.quantize(torch.randn(8, 64).half(), "nvfp4"))
    torch.save({"w": w}, tmp_path / "w.pt")
    program = (
        f"import sys; {imports}; w = torch.load(sys.argv[1])['w']; print(w.dtype, neve.dequantize(w).sum().item())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "w.pt"], text=True)
    assert printed.split() == ["torch.float16", str(neve.dequantize(w).sum().item())]


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize(
    ("format", "block"),
    [("fp8", None), ("fp8", (128, 128)), ("fp8_e5m2", (1, -1)), ("int8", (1, -1)), ("int8", (1, 128)),
     ("int4", (1, 128)), ("fp6", (1, 48)), ("nvfp4", None), ("mxfp4", None), ("mxfp8", None)],
    ids=str,
)  # fmt: skip
def test_a_value_that_is_not_finite_stays_so_and_harms_no_other_row(device, format, block, bad):
    x = torch.randn(5, 384, device=device).bfloat16()
    x[2, 200] = 0
    expected = values(neve.quantize(x, format, block=block))
    x[2, 200] = bad
    result = values(neve.quantize(x, format, block=block))
    assert result[2, 200].isnan()
    assert_same_bits(result[[0, 1, 3, 4]], expected[[0, 1, 3, 4]])
    fused = values(neve.activation(x, "gelu_sigmoid", quant=format, quant_block=block))
    assert fused[2, 200].isnan() and fused[[0, 1, 3, 4]].isfinite().all()
