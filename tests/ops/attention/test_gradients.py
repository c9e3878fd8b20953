"""The backward pass of dense and ragged attention against float64."""

import pytest
import torch

import neve
from tests.support.batches import Batch, offsets
from tests.support.gradients import assert_gradients_match, draw_cotangents
from tests.support.memory import (
    Embedded,
    assert_same_bits,
    needs_gpu_memory,
    poisoned,
    poisoned_allocations,
    with_peak_bytes,
)

BF16, FP16 = torch.bfloat16, torch.float16
MODES = [pytest.param(mode, marks=pytest.mark.gpu) for mode in ("default", "deterministic")]
# For sizes that matter to the kernels alone.
on_gpu = pytest.mark.parametrize("device", MODES, indirect=True)


@pytest.fixture(params=["cpu", *MODES])
def device(request, monkeypatch):
    """Outputs and scratch start as NaN in either mode."""
    if request.param == "default":
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)
    with poisoned_allocations():
        yield "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


def gradients(arguments, d_out, d_lse=None, **options):
    leaves = {name: arguments[name].detach().requires_grad_() for name in "qkv"}
    if options.get("sinks") is not None:
        leaves["sinks"] = options.pop("sinks").detach().requires_grad_()
    operator = neve.attention if arguments["q"].dim() == 4 else neve.ragged_attention
    out, lse = operator(**arguments | leaves, **{"causal": True, **options}, return_lse=True)
    results = [(out, d_out.view_as(out)), *([] if d_lse is None else [(lse, d_lse.view_as(lse))])]
    return torch.autograd.grad([x for x, _ in results], list(leaves.values()), [x for _, x in results])


def check(batch, arguments, *, gap=0, with_lse=False, mask=None, **options):
    cotangents = draw_cotangents(batch, with_lse=with_lse)
    found = gradients(arguments, *cotangents[: 1 + with_lse], **options, **({} if mask is None else {"mask": mask}))
    masks = None if mask is None else mask[(None,) * (4 - mask.dim())].expand(len(batch.q), -1, -1, -1)
    assert_gradients_match(batch, cotangents, *found, gap=gap, masks=masks, **options)


@pytest.mark.curated
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize(("width", "v_width"), [(40, 64), (128, 128), (192, 128), (160, 192), (256, 256)])
@on_gpu
def test_every_variant(device, dtype, softcap, width, v_width):
    batch = Batch.random(device, [420, 130], [420, 97], heads=(4, 2), width=width, v_width=v_width, dtype=dtype)
    check(batch, batch.ragged(), softcap=softcap)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("width", [64, 96, 256])
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (1, 300), (300, 1), (127, 129), (257, 128), (512, 512), (65, 641)]
)
@on_gpu
def test_dense_lengths(device, queries, keys, width, causal):
    batch = Batch.random(device, [keys] * 2, [queries] * 2, heads=(6, 2), width=width)
    check(batch, batch.dense(head_major=causal), causal=causal)


@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_empty_requests_rows_that_see_no_key_and_unused_keys(device, width, causal):
    batch = Batch.random(device, [0, 5, 260, 0, 70, 129, 1], [3, 0, 300, 0, 200, 64, 1], heads=(2, 2), width=width)
    check(batch, batch.ragged(gap=9), gap=9, causal=causal, with_lse=True)


@pytest.mark.parametrize("window", [(0, 0), (37, None), (130, 50), (None, 200), (10**12, 10**12)])
@pytest.mark.parametrize("width", [64, 128, 192])
@on_gpu
def test_windows(device, window, width):
    batch = Batch.random(device, [700, 300, 90], [700, 100, 350], heads=(4, 1), width=width)
    check(batch, batch.ragged(), causal=False, window=window)


@pytest.mark.parametrize("heads", [(1, 1), (12, 1), (28, 4), (136, 68)])
@on_gpu
def test_groups(device, heads):
    batch = Batch.random(device, [260] * 2, [260] * 2, heads=heads, width=64)
    check(batch, batch.dense())


@pytest.mark.parametrize("scale", [0.0, -0.1, 0.5])
def test_scales(device, scale):
    batch = Batch.random(device, [200], [150], dtype=FP16)
    check(batch, batch.dense(), scale=scale)


@pytest.mark.parametrize("with_lse", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_sinks(device, dtype, with_lse):
    batch = Batch.random(device, [200, 0, 30], [200, 4, 60], width=64)
    sinks = torch.linspace(-2, 6, 8, device=device).to(BF16).to(dtype)
    check(batch, batch.ragged(), sinks=sinks, window=(127, None), with_lse=with_lse)


@pytest.mark.parametrize("shape", [(8,), (2, 8)])
def test_alibi_under_a_large_cap(device, shape):
    batch = Batch.random(device, [200, 140], [200, 30])
    check(batch, batch.ragged(), alibi_slopes=torch.rand(shape).to(device, BF16) / 8, softcap=200.0, causal=False)


@pytest.mark.parametrize("dtype", [torch.bool, BF16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(2, 1, 1, 150), (140, 150), (2, 8, 140, 150), (8, 140, 1)])
def test_masks(device, shape, dtype):
    batch = Batch.random(device, [150] * 2, [140] * 2, width=256 if dtype == BF16 else 128)
    generator = torch.Generator().manual_seed(2)
    mask = torch.rand(shape, generator=generator) < 0.7
    if dtype != torch.bool:
        mask = torch.randn(shape, generator=generator).to(BF16).where(mask, -torch.inf)
    check(batch, batch.dense(), mask=mask.to(device, dtype))


@pytest.mark.parametrize("width", [128, 256])
def test_keys_that_no_query_sees_may_hold_anything(device, width):
    batch = Batch.random(device, [400] * 2, [100] * 2, width=width)
    shown = (torch.arange(400, device=device) % 97 > 10).expand(2, 1, 1, 400)
    arguments, (d_out, _) = batch.dense(), draw_cotangents(batch)
    clean = gradients(arguments, d_out, mask=shown, window=(150, None))
    for name in "kv":
        arguments[name][:, :150] = arguments[name][:, ~shown[0, 0, 0]] = torch.nan
    torch.testing.assert_close(gradients(arguments, d_out, mask=shown, window=(150, None)), clean, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_rows_whose_every_key_has_the_lowest_bias(device, dtype, causal):
    """As transformers masks the rows of padding. The bias swallows the logits, so the weights are even."""
    batch, mask = Batch.random(device, [300], [300]), torch.zeros(300, 300, dtype=dtype, device=device)
    mask[:140] = torch.finfo(dtype).min
    cotangents = draw_cotangents(batch)
    found = gradients(batch.dense(), cotangents[0], mask=mask, causal=causal)
    assert_gradients_match(batch, cotangents, *found, masks=[mask.clamp(min=-1e38)], causal=causal)


def test_keys_that_requests_share_get_the_sum_or_nan(device):
    batch = Batch.random(device, [200, 90, 200], [70, 30, 50])
    batch.k[2], batch.v[2] = batch.k[0], batch.v[0]
    arguments, cotangents = batch.ragged(), draw_cotangents(batch)
    _, dk, dv = gradients(arguments, cotangents[0])
    # An empty request takes the offsets back to the first one's keys.
    q_offsets, kv_offsets = torch.tensor([[0, 70, 100, 100, 150], [0, 200, 290, 0, 200]], device=device)
    shared = gradients(arguments | {"q_offsets": q_offsets, "kv_offsets": kv_offsets}, cotangents[0])
    for found, apart in zip(shared[1:], (dk, dv), strict=True):
        torch.testing.assert_close(found[200:290], apart[200:290])
        summed = apart[:200].float() + apart[290:]
        assert found[:200].isnan().all() or torch.allclose(found[:200].float(), summed, atol=0.03, rtol=0.02)


def test_rows_that_no_request_owns_get_zeros(device):
    batch = Batch.random(device, [140, 60], [130, 60])
    arguments, cotangents = batch.ragged(), draw_cotangents(batch)

    def padded(x):
        return torch.cat(
            [poisoned((7, *x.shape[1:]), x.dtype, device), x, poisoned((200, *x.shape[1:]), x.dtype, device)]
        )

    # Offsets that are padded with zeros, as engines pad them.
    arguments = {name: padded(x) if name in "qkv" else torch.cat([x + 7, x * 0]) for name, x in arguments.items()}
    arguments["kv_lens"] = torch.tensor([140, 60, 0, 0, 0], device=device)
    found = gradients(arguments, padded(cotangents[0]))
    assert all((x[:7] == 0).all() and (x[-200:] == 0).all() for x in found)
    assert_gradients_match(batch, cotangents, *(x[7:-200] for x in found))


@on_gpu
def test_many_requests(device):
    batch = Batch.random(device, [2 + i % 7 * 3 for i in range(300)], [i % 5 * 4 for i in range(300)], heads=(2, 1))
    cotangents = draw_cotangents(batch)
    found = gradients(batch.ragged(), cotangents[0])
    wide = {name: x.cpu().double() if name in "qkv" else x.cpu() for name, x in batch.ragged().items()}
    for ours, exact in zip(found, gradients(wide, cotangents[0].cpu().double()), strict=True):
        torch.testing.assert_close(ours.cpu().double(), exact, atol=0.08, rtol=0.02)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_nothing_to_attend_to(device, batch, queries, keys):
    sizes = {"q": queries, "k": keys, "v": keys}
    arguments = {name: torch.ones(batch, size, 2, 64, dtype=BF16, device=device) for name, size in sizes.items()}
    d_lse = torch.ones(batch, queries, 2, device=device)
    *found, d_sinks = gradients(arguments, arguments["q"], d_lse, sinks=torch.zeros(2, device=device))
    assert_same_bits(found, [torch.zeros_like(x) for x in arguments.values()])
    assert d_sinks.tolist() == [batch * queries] * 2


def test_wild_offsets_stay_in_bounds(device):
    batch = Batch.random(device, [300], [300])
    arguments, (d_out, _) = batch.ragged(), draw_cotangents(batch)
    for seed in range(4):
        wild = torch.randint(-100, 400, (2, 12), generator=torch.Generator().manual_seed(seed)) ** (1 + seed % 2 * 2)
        arguments["q_offsets"], arguments["kv_offsets"] = wild.to(device)
        assert all(x.isfinite().all() for x in gradients(arguments, d_out))


@pytest.mark.parametrize("device", ["cpu", MODES[1]], indirect=True)
def test_strided_and_broadcast_tensors_give_the_same_bits(device):
    batch = Batch.random(device, [150] * 2, [150] * 2)
    arguments, (d_out, _) = batch.dense(), draw_cotangents(batch)
    d_out = d_out.view_as(arguments["q"])
    for margin, view in ((8, d_out), (3, d_out[:1, :1].expand_as(d_out)), (8, d_out[..., :1].expand_as(d_out))):
        embedded = {name: Embedded(x, margin=margin).view for name, x in arguments.items()}
        expected = gradients(arguments, view.contiguous(), deterministic=True)
        assert_same_bits(gradients(embedded, view, deterministic=True), expected)


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize("causal", [False, True])
def test_long_sequences_and_the_same_bits_on_every_run(causal):
    batch = Batch.random("cuda", [3000] * 2, [3000] * 2, heads=(16, 4))
    check(batch, batch.dense(), causal=causal)
    arguments, (d_out, _) = batch.dense(), draw_cotangents(batch)
    first = gradients(arguments, d_out, causal=causal, deterministic=True)
    for _ in range(5):
        assert_same_bits(gradients(arguments, d_out, causal=causal, deterministic=True), first)
        with poisoned_allocations():
            assert_same_bits(gradients(arguments, d_out, causal=causal), first)


@pytest.mark.gpu
def test_with_both_options_a_request_has_the_same_bits_in_any_batch(gpu):
    batch = Batch.random(gpu, [500, 900, 40], [500, 900, 40])
    d_out, options = draw_cotangents(batch)[0], {"deterministic": True, "batch_invariant": True}
    alone = gradients(batch.select([1]).ragged(), d_out[500:1400], **options)
    assert_same_bits([x[500:1400] for x in gradients(batch.ragged(), d_out, **options)], alone)


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_memory_is_linear_and_offsets_pass_32_bits():
    tokens = 2**17
    q = torch.zeros(tokens, 136, 128, dtype=BF16, device="cuda")
    needs_gpu_memory(30)
    batch = Batch.random("cuda", [200], [200], heads=(136, 1))
    k, v = (torch.zeros_like(q[:, :1]) for _ in range(2))
    q[-200:], k[-200:], v[-200:] = batch.q[0], batch.k[0], batch.v[0]
    starts = offsets([tokens - 200, 200], "cuda")
    arguments = {"q": q, "k": k, "v": v, "q_offsets": starts, "kv_offsets": starts}
    found, peak = with_peak_bytes(lambda: gradients(arguments, q, window=(300, None)))
    assert peak < 5 * q.nbytes
    cotangents = batch.q[0], torch.zeros(200, 136, device="cuda")
    assert_gradients_match(batch, cotangents, *(x[-200:] for x in found))
