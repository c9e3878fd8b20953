"""The products of FlashInfer, sgl-kernel and DeepGEMM, on operands whose products are exact."""

import functools

import pytest
import torch

import neve
from neve.compat import deep_gemm, flashinfer, sgl_kernel
from tests.support import peer_rows
from tests.support.batches import offsets
from tests.support.peer_rows import E4M3, assert_equals, random_fp4, scaled_values, swizzled_bytes

OPS, BF16, FP16, E5M2 = torch.ops.sgl_kernel, torch.bfloat16, torch.float16, torch.float8_e5m2


@pytest.fixture
def codes(device):
    return functools.partial(peer_rows.small_integers, device=device)


@pytest.fixture
def scales(device):
    return functools.partial(peer_rows.powers_of_two, device=device)


def by_segments(x, weights, lengths):
    return torch.cat([rows.double() @ w.double().T for rows, w in zip(x.split(lengths), weights, strict=True)])


def test_16_bit_products(codes):
    a, w, bias = codes(2, 5, 64, dtype=BF16), codes(2, 24, 64, dtype=BF16), codes(24, dtype=BF16)
    exact = a.double() @ w.double().mT
    assert_equals(flashinfer.bmm_bf16(a, w.mT, out_dtype=torch.float32), exact, torch.float32)
    assert_equals(flashinfer.mm_bf16(a[0], w[0].T, bias), exact[0] + bias)
    flashinfer.tgv_gemm_sm100(a[0], w[0].T.contiguous(), bias, out=(out := a.new_empty(5, 24)))
    assert_equals(out, exact[0] + bias)

    xs, ws = [codes(3, 20, dtype=FP16), codes(1, 64, dtype=FP16)], [codes(7, 20, dtype=FP16), w[0].half()]
    for product in (sgl_kernel.cublas_grouped_gemm, lambda *given: OPS.cublas_grouped_gemm(*given, 0, 0)):
        product(xs, ws, outs := [xs[0].new_zeros(3, 7), xs[0].new_zeros(1, 24)], FP16)
        for x, own, out in zip(xs, ws, outs, strict=True):
            assert_equals(out, x.double() @ own.double().T, FP16)


def test_fp8_with_one_scale(codes, scales):
    a, w, (a_scale, b_scale) = codes(2, 5, 256), codes(2, 48, 256, dtype=E5M2), scales(2, 1)
    exact = a.double() @ w.double().mT * a_scale * b_scale
    for peer in (flashinfer, sgl_kernel):
        assert_equals(peer.bmm_fp8(a, w.mT, a_scale, b_scale[0], FP16), exact, FP16)
    OPS.bmm_fp8(a, w.mT, out := a.new_empty(2, 5, 48, dtype=BF16), a_scale, b_scale, a.new_empty(0), 0)
    assert_equals(out, exact)
    prepared = flashinfer.prepare_low_latency_gemm_weights(w[0], {})
    assert prepared.shape == (2, 48, 128)
    assert_equals(flashinfer.mm_fp8(a[0], prepared, a_scale * b_scale), exact[0])


@pytest.mark.parametrize("source", [sgl_kernel, OPS], ids=["functions", "ops"])
@pytest.mark.parametrize(("name", "dtype"), [("fp8_scaled_mm", E4M3), ("int8_scaled_mm", torch.int8)])
def test_scales_for_rows_and_columns(codes, scales, source, name, dtype):
    a, w, of_a, of_w = codes(5, 64, dtype=dtype), codes(48, 64, dtype=dtype), scales(5, 1), scales(48)
    bias, exact = codes(48, dtype=FP16), a.double() @ w.double().T * of_a * of_w
    assert_equals(getattr(source, name)(a, w.T, of_a, of_w, FP16, bias), exact + bias, FP16)
    assert_equals(getattr(source, name)(a, w.T, of_a[:, 0], of_w[None], BF16, None), exact)


def test_fp8_in_blocks(codes, scales):
    a, w, of_a, of_w = codes(130, 384), codes(256, 384), scales(130, 3), scales(2, 3)
    exact = scaled_values(a, of_a) @ scaled_values(w, of_w, 128).T
    columns, tall = of_a.T.contiguous(), scales(2, 3)
    for source in (sgl_kernel, OPS):
        assert_equals(source.fp8_blockwise_scaled_mm(a, w.T, columns.T, of_w.T, BF16), exact)
    assert_equals(flashinfer.gemm.gemm_fp8_nt_groupwise(a, w, of_a, of_w, "K", out_dtype=FP16), exact, FP16)
    assert_equals(flashinfer.gemm.gemm_fp8_nt_groupwise(a, w, columns, of_w.T.contiguous(), "MN"), exact)
    in_tiles = scaled_values(a, tall, 128) @ scaled_values(w, of_w, 128).T
    assert_equals(flashinfer.gemm.gemm_fp8_nt_blockscaled(a, w, tall, of_w, "K"), in_tiles)

    aligned = deep_gemm.get_col_major_tma_aligned_tensor(of_a)
    assert aligned.stride() == (1, 132) and deep_gemm.get_mn_major_tma_aligned_tensor(aligned) is aligned
    for product in (deep_gemm.gemm_fp8_fp8_bf16_nt, deep_gemm.fp8_gemm_nt):
        product((a, aligned), (w, of_w), out := a.new_zeros(130, 256, dtype=BF16))
        assert_equals(out, exact)
    total = torch.ones_like(out, dtype=torch.float32)
    deep_gemm.fp8_gemm_nt((a, tall), (w, of_w), total, c=total, recipe=(128, 128, 128), disable_ue8m0_cast=True)
    assert_equals(total, in_tiles + 1, torch.float32)
    deep_gemm.fp8_gemm_nt((a, tall), (w, of_w), out, recipe_a=(128, 128), recipe_b=(128, 128))
    assert_equals(out, in_tiles)
    for of_tokens in (of_a, columns, torch.nn.functional.pad(columns, (0, 2))):
        assert_equals(flashinfer.gemm.fp8_blockscale_gemm_sm90(a, w, of_tokens, of_w), exact)
    deep_gemm.bf16_gemm_nt(a.bfloat16(), w.bfloat16(), out)
    assert_equals(out, a.double() @ w.double().T)


def test_a_block_scaled_product_quantises_16_bit_tokens(device, codes, scales):
    x, w, of_w = codes(5, 256).bfloat16(), codes(64, 256), scales(64, 2)
    x[:, ::128] = 448  # Each group's scale is then 1, and its codes are exact.
    assert_equals(flashinfer.gemm.fp8_blockscale_gemm_sm90(x, w, None, of_w), x.double() @ scaled_values(w, of_w).T)
    with pytest.raises(ValueError, match="weight_scale goes with an FP8 weight"):
        flashinfer.gemm.fp8_blockscale_gemm_sm90(x, w)


def test_deepgemm_multiplies_nothing_while_an_engine_warms_it_up(codes):
    a, out = codes(4, 128).bfloat16(), codes(4, 4).bfloat16().fill_(7)
    deep_gemm.set_compile_mode(1)
    try:
        deep_gemm.bf16_gemm_nt(a, a, out)
        assert deep_gemm.get_compile_mode() == 1 and (out == 7).all()
    finally:
        deep_gemm.set_compile_mode(0)
    deep_gemm.bf16_gemm_nt(a, a, out)
    assert_equals(out, a.double() @ a.double().T)


def test_interleaved_scales_are_those_that_the_quantiser_swizzles(device):
    x = torch.randn(130, 160, device=device).bfloat16()
    plain, swizzled = (flashinfer.fp4_quantize(x, is_sf_swizzled_layout=flag)[1] for flag in (False, True))
    interleaved = flashinfer.block_scale_interleave(plain)
    # Row 33's scale 5 is in the second tile of 512, at 16 * (33 % 32) + 4 * (33 // 32) + 5 % 4.
    assert torch.equal(interleaved, swizzled.flatten()) and interleaved[512 + 16 + 4 + 1] == plain[33, 5]


def test_deepgemms_casts(device):
    x = torch.randn(256, 256, device=device).bfloat16()
    peer_rows.assert_in_fp8_groups(*deep_gemm.per_token_cast_to_fp8(x), x.double())
    codes, scales = deep_gemm.per_block_cast_to_fp8(x, use_ue8m0=True)
    assert torch.equal(scales, (x.float().view(2, 128, 2, 128).abs().amax((1, 3)) / 448).log2().ceil().exp2())
    torch.testing.assert_close(scaled_values(codes, scales, 128), x.double(), rtol=1 / 16, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["m_grouped_gemm_fp8_fp8_bf16_nt_", "m_grouped_fp8_gemm_nt_", "m_grouped_bf16_gemm_nt_"]
)
def test_deepgemms_groups(device, codes, scales, name):
    a, w, of_a, of_w = codes(512, 256), codes(4, 128, 256), scales(512, 2), scales(4, 1, 2)
    x, weights, in_fp8 = scaled_values(a, of_a), scaled_values(w, of_w, 128), "fp8" in name
    rhs, out = (w, of_w) if in_fp8 else weights.bfloat16(), a.new_full((512, 128), 7, dtype=BF16)
    assert deep_gemm.get_m_alignment_for_contiguous_layout() == 128
    m_indices = torch.tensor([3] * 200 + [-1] * 184 + [1] * 128, dtype=torch.int32, device=device)
    getattr(deep_gemm, f"{name}contiguous")((a, of_a) if in_fp8 else x.bfloat16(), rhs, out, m_indices)
    if name.endswith("fp8_gemm_nt_"):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
            (a, of_a), rhs, out.fill_(7), grouped_layout=m_indices, ensure_zero_padding=True
        )
    assert_equals(out[m_indices >= 0], by_segments(x[m_indices >= 0], weights[[3, 1]], [200, 128]))

    counts, out = [5, 0, 128, 77], out.fill_(7).view(4, 128, 128)
    pair = a.view(4, 128, 256), deep_gemm.get_mn_major_tma_aligned_tensor(of_a.view(4, 128, 2))
    lhs = pair if in_fp8 else x.bfloat16().view(4, 128, 256)
    getattr(deep_gemm, f"{name}masked")(lhs, rhs, out, torch.tensor(counts, dtype=torch.int32, device=device), 64)
    for own, exact, count in zip(out, x.view(4, 128, 256) @ weights.mT, counts, strict=True):
        assert_equals(own[:count], exact[:count])
        assert (own[count:] == 7).all()


@pytest.mark.parametrize("dtype", [FP16, E4M3], ids=str)
@pytest.mark.parametrize("column_major", [False, True])
def test_segments(device, codes, dtype, column_major):
    x, w, lengths = codes(30, 64, dtype=dtype), codes(4, 24, 64, dtype=dtype), [7, 0, 23]
    wrapper, stored = flashinfer.SegmentGEMMWrapper(x.new_empty(0)), w if column_major else w.mT.contiguous()
    result = wrapper.run(x, stored, 3, column_major, seg_lens=torch.tensor(lengths))
    assert_equals(result, by_segments(x, w[:3], lengths), FP16 if dtype == FP16 else BF16)
    chosen, out = torch.tensor([3, 0, 3], device=device), x.new_empty(30, 24, dtype=FP16)
    wrapper.run(x, stored, 3, column_major, out, seg_indptr=offsets(lengths, device).long(), weight_indices=chosen)
    assert_equals(out, by_segments(x, w[chosen], lengths), FP16)


@pytest.mark.parametrize("major", ["MN", "K"])
def test_groups_in_fp8_blocks(device, codes, scales, major):
    a, w, of_a, of_w, lengths = codes(140, 256), codes(3, 256, 256), scales(140, 2), scales(3, 2, 2), [4, 0, 136]
    given = (of_a, of_w) if major == "K" else (of_a.T.contiguous(), of_w.mT.contiguous())
    result = flashinfer.gemm.group_gemm_fp8_nt_groupwise(a, w, *given, offsets(lengths, device), scale_major_mode=major)
    assert_equals(result, by_segments(scaled_values(a, of_a), scaled_values(w, of_w, 128), lengths))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_groups_in_mxfp4(device, codes, dtype):
    a, of_a, lengths = codes(140, 160, dtype=dtype), peer_rows.powers_of_two(140, 5), [4, 132, 4]
    padded = torch.ones(512, 5)
    for group, (first, own) in enumerate(zip([0, 4, 136], of_a.split(lengths), strict=True)):
        padded[(first + 127 * group) // 128 * 128 :][: len(own)] = own
    w, of_w, weights = map(torch.stack, zip(*(random_fp4(72, 160, device, 32) for _ in lengths), strict=True))
    a_scale = swizzled_bytes(padded.to(torch.float8_e8m0fnu)).to(device)
    result = flashinfer.gemm.group_gemm_mxfp4_nt_groupwise(a, w, a_scale, of_w, offsets(lengths, device))
    assert_equals(result, by_segments(scaled_values(a, of_a.to(device), 1, 32), weights, lengths))


@pytest.mark.parametrize("block", [16, 32])
def test_fp4(device, block):
    (a, of_a, x), (b, of_b, w) = (random_fp4(rows, 160, device, block) for rows in (5, 136))
    alpha = torch.tensor([0.25], device=device)
    options = {"block_size": block, "use_nvfp4": block == 16}
    assert_equals(flashinfer.mm_fp4(a, b.T, of_a, of_b.T, alpha, **options), x @ w.T / 4)
    if block == 16:
        assert_equals(
            sgl_kernel.cutlass_scaled_fp4_mm(a, b, of_a.view(E4M3), of_b.view(E4M3), alpha, BF16), x @ w.T / 4
        )
        OPS.cutlass_scaled_fp4_mm(out := a.new_empty(5, 136, dtype=FP16), a, b, of_a, of_b, alpha)
        assert_equals(out, x @ w.T / 4, FP16)
    for refused in ({"backend": "trtllm"}, {"use_8x4_sf_layout": True}):
        with pytest.raises(neve.UnsupportedError, match=next(iter(refused))):
            flashinfer.mm_fp4(a, b.T, of_a, of_b.T, alpha, **options, **refused)
    with pytest.raises(ValueError, match=r"a_descale must hold \[128, \d+\] swizzled bytes"):
        flashinfer.mm_fp4(a, b.T, of_a[:5], of_b.T, alpha, **options)


@pytest.mark.filterwarnings("error:Accessing the data pointer")
def test_raw_products_have_shapes_under_fake_tensors():
    with torch._subclasses.FakeTensorMode():
        a, w, scale = torch.empty(5, 64, dtype=E4M3), torch.empty(48, 64, dtype=E4M3), torch.empty(1)
        result = OPS.fp8_scaled_mm(a, w.T, scale, scale, FP16, None)
    assert (result.shape, result.dtype) == ((5, 48), FP16)
