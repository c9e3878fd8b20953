"""`attention(precision="8bit")`, against float64 and the errors that the manual states."""

import pytest
import torch

import neve
from neve.ops.attention.dense_8_bit import steps
from tests.support.batches import Batch, assert_unattended, attend, dense_attention
from tests.support.blocks import draw_blocks, for_each_key
from tests.support.gpus import tier_of
from tests.support.graphs import capture
from tests.support.memory import assert_same_bits, poisoned_allocations
from tests.support.models import record_smollm2_attention, record_vit_attention, recording

pytestmark = pytest.mark.curated


@pytest.fixture(autouse=True)
def _at_any_size(patch_steps):
    patch_steps(steps, "PRODUCTS_FOR_A_ROW", 0)


def errors(batch, blocks=None, **options):
    """Of each request: the error's norm over the output's, and the LSE's largest error."""
    with poisoned_allocations():
        out, lse = attend(batch.dense(), causal=False, precision="8bit", block_mask=blocks, **options)
    masks = [None] * len(out) if blocks is None else for_each_key(blocks, 128, batch)
    for i, request in enumerate(zip(batch.q, batch.k, batch.v, strict=True)):
        exact, exact_lse = dense_attention(*request, torch.float64, causal=False, mask=masks[i], **options)
        assert torch.equal(lse[i].isneginf(), exact_lse.isneginf())
        yield ((out[i] - exact).norm() / exact.norm()).item(), (lse[i] - exact_lse)[exact_lse.isfinite()].abs().max()


def check(batch, most=0.045, most_in_lse=0.1, **options):
    for error, lse_error in errors(batch, **options):
        assert error <= most and lse_error <= most_in_lse


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("width", "v_width"), [(128, 128), (96, 80), (72, 72)])
def test_every_variant(device, dtype, width, v_width):
    check(Batch.random(device, [700] * 2, [300] * 2, heads=(6, 2), width=width, v_width=v_width, dtype=dtype))


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (127, 129), (128, 128), (129, 127), (3, 4200), (2200, 257)])
def test_the_ends_of_tiles(device, queries, keys):
    check(Batch.random(device, [keys] * 3, [queries] * 3, heads=(4, 4)))


@pytest.mark.parametrize("scale", [-0.1, 0.0])
def test_any_sign_of_scale(device, scale):
    check(Batch.random(device, [300], [70]), scale=scale)


def test_each_query_finds_its_own_key(device):
    batch = Batch.random(device, [500], [500], heads=(2, 2))
    batch.q[0].copy_(3 * batch.k[0].flip(0))
    check(batch, most=0.03, most_in_lse=0.2)


def test_keys_with_a_large_shared_offset(device):
    """Without its mean taken off, a key's own part would round to zero."""
    batch = Batch.random(device, [900], [200], dtype=torch.float16)
    batch.k[0] += 300 * torch.randn_like(batch.k[0][0])
    check(batch)


def test_outlying_columns(device):
    batch = Batch.random(device, [900], [200])
    for rows, columns, factor in ((batch.q, 3, 100), (batch.k, 3, 0.01), (batch.q, 70, 0.01), (batch.k, 70, 100)):
        rows[0][..., columns] *= factor
    check(batch)
    batch.v[0][..., 5] *= 1000
    out = attend(batch.dense(), causal=False, precision="8bit")[0][0, ..., 6:]
    exact = dense_attention(batch.q[0], batch.k[0], batch.v[0], torch.float64, causal=False)[0][..., 6:]
    assert (out - exact).norm() <= 0.045 * exact.norm()


def test_a_sink_does_not_drown_the_other_keys(device):
    batch = Batch.random(device, [3000], [130], heads=(2, 2))
    batch.q[0][..., 0], batch.k[0][0, :, 0], batch.v[0][0] = 8, 20, 0
    check(batch, most=0.09, most_in_lse=0.2)


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_a_million_keys_do_not_drift():
    batch = Batch.random("cuda", [1 << 20], [16], heads=(1, 1), dtype=torch.float16)
    batch.v[0] += 1.5
    check(batch, most=0.002, most_in_lse=0.01)


def test_a_block_mask(device):
    batch = Batch.random(device, [4500] * 2, [300] * 2, heads=(4, 2))
    blocks = draw_blocks(batch, 128, kept=0.25)
    blocks[1, :, 1] = False
    check(batch, blocks=blocks)
    out, lse = attend(batch.dense(), causal=False, precision="8bit", block_mask=blocks)
    assert_unattended(out[1, 128:256], lse[1, 128:256])


def test_what_is_not_finite_stays_in_its_row_or_its_head(device):
    batch = Batch.random(device, [300] * 2, [140] * 2, heads=(2, 2))
    batch.q[0][7, 0, 3], batch.k[0][5, 1, 0], batch.v[1][299, 0, 9] = torch.inf, torch.nan, torch.nan
    spoiled = ~neve.attention(**batch.dense(), precision="8bit").isfinite().all(-1)
    expected = torch.zeros_like(spoiled)
    expected[0, 7, 0] = expected[0, :, 1] = expected[1, :, 0] = True
    assert torch.equal(spoiled, expected)


@pytest.mark.parametrize("options", [{"causal": True}, {"softcap": 3.0}, {"window": (9, 9)}, {"batch_invariant": True}])
def test_other_calls_stay_exact(device, options):
    arguments = Batch.random(device, [300], [70]).dense() | options
    assert_same_bits(neve.attention(**arguments, precision="8bit"), neve.attention(**arguments))


def test_a_gradient_is_refused():
    with pytest.raises(neve.UnsupportedError, match="gradient is not served with precision"):
        neve.attention(*torch.ones(3, 1, 4, 1, 128, requires_grad=True), precision="8bit")


@pytest.mark.gpu
@pytest.mark.parametrize(("requests", "keys"), [(3, 100), (3, 900), (5, 200), (7, 4300)])
def test_items_that_two_blocks_share_keep_their_bits(gpu, requests, keys):
    """A request has 60 items. Alone it leaves SMs idle, and so none of its items is cut."""
    if tier_of(gpu) != "hopper":
        pytest.skip("only Hopper has the kernel")
    batch = Batch.random(gpu, [keys] * requests, [600] * requests, heads=(12, 4)).dense()
    with poisoned_allocations():
        together = attend(batch, causal=False, precision="8bit")
    for i in range(requests):
        alone = attend({name: x[i : i + 1] for name, x in batch.items()}, causal=False, precision="8bit")
        assert_same_bits([x[i : i + 1] for x in together], alone)


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_more_items_than_blocks_in_a_graph_on_views():
    q, k, v = torch.randn(2, 3, 12, 1500, 128, dtype=torch.bfloat16, device="cuda").transpose(2, 3).unbind(1)
    neve.attention(q, k, v, precision="8bit")
    graph, out = capture(lambda: neve.attention(q, k, v, precision="8bit"))
    k.normal_()
    graph.replay()
    assert_same_bits(out, neve.attention(q, k, v, precision="8bit"))
    assert (out - (exact := neve.attention(q, k, v))).float().norm() <= 0.045 * exact.float().norm()


@pytest.mark.model
@pytest.mark.parametrize(("name", "record"), [("attention", record_smollm2_attention), ("vit", record_vit_attention)])
def test_recorded_activations(device, name, record):
    """Both models have heads of 64, which are widened with zeros to reach the kernel. No mask is causal here."""
    for layer in recording(name, record):
        batch = Batch(*([torch.nn.functional.pad(x, (0, 8)).to(device)] for x in layer))
        ((error, lse_error),) = errors(batch, scale=1 / 8)
        print(f"{name}: {error:.2%}, LSE {lse_error:.3f}")
        assert error <= 0.03
