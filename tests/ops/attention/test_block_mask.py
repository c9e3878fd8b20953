"""`block_mask`, against the oracle with the same mask for each query and key."""

import pytest
import torch

import neve
from tests.support.batches import Batch, assert_unattended, attend
from tests.support.blocks import draw_blocks, for_each_key
from tests.support.memory import assert_same_bits

pytestmark = pytest.mark.curated


def check(batch, blocks, size=128, mask=None, **options):
    results = attend(batch.dense(), block_mask=blocks, block_size=size, mask=mask, **options)
    shown = for_each_key(blocks, size, batch)
    batch.assert_matches(*results, masks=shown if mask is None else shown & mask, **options)
    return results


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("width", "v_width"), [(64, 64), (72, 72), (128, 128), (192, 128), (256, 256)])
def test_every_variant(device, dtype, width, v_width):
    batch = Batch.random(device, [900] * 2, [300] * 2, heads=(3, 3), width=width, v_width=v_width, dtype=dtype)
    check(batch, draw_blocks(batch, 128), causal=False)


@pytest.mark.parametrize("heads", [(2, 2), (8, 2), (7, 1)], ids=str)
@pytest.mark.parametrize("size", [32, 96, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_any_size_of_block_and_group_of_heads(device, size, heads, causal):
    batch = Batch.random(device, [705] * 2, [449] * 2, heads=heads)
    check(batch, draw_blocks(batch, size), size, causal=causal)


@pytest.mark.parametrize("view", [lambda x: x[:1], lambda x: x[:, :1], lambda x: x.mT.contiguous().mT])
def test_it_broadcasts_and_may_have_any_strides(device, view):
    batch = Batch.random(device, [600] * 2, [300] * 2)
    check(batch, view(draw_blocks(batch, 128)), causal=False)


def test_with_the_other_options(device):
    batch = Batch.random(device, [1000] * 2, [400] * 2, heads=(4, 2))
    options = {"softcap": 4.0, "window": (333, 70), "sinks": torch.ones(4, device=device), "causal": False}
    padding = (torch.arange(1000) < torch.tensor([[1000], [850]]))[:, None, None].to(device)
    check(batch, draw_blocks(batch, 128), mask=padding, alibi_slopes=torch.full([4], 0.01, device=device), **options)


def test_hidden_blocks_are_not_read_and_a_row_without_any_is_zeros(device):
    batch = Batch.random(device, [700], [300], heads=(2, 2))
    blocks = draw_blocks(batch, 128)
    blocks[..., 2] = blocks[:, :, 1] = False
    out, lse = check(batch, blocks, causal=False)
    assert_unattended(out[0, 128:256], lse[0, 128:256])
    if device == "cuda":
        batch.k[0][256:384] = batch.v[0][256:384] = torch.nan
        assert_same_bits(attend(batch.dense(), block_mask=blocks, causal=False)[0], out)


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_many_items_and_rows_that_take_several_segments():
    batch = Batch.random("cuda", [40000], [130], heads=(2, 2), dtype=torch.float16)
    check(batch, draw_blocks(batch, 128, kept=0.9), causal=False)
    batch = Batch.random("cuda", [3000] * 2, [3000] * 2, heads=(12, 12), width=64)
    check(batch, draw_blocks(batch, 128, kept=0.25), causal=False)


def test_no_keys(device):
    batch = Batch.random(device, [0], [5])
    assert_unattended(*attend(batch.dense(), block_mask=draw_blocks(batch, 128)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"block_mask": torch.ones(1, 2, 2, 2, dtype=torch.bool)}, ValueError, r"block_mask.*\[1, 2, 2, 3\]"),
        ({"block_mask": torch.ones(1, 2, 2, 3)}, TypeError, "block_mask"),
        ({"block_size": 48}, ValueError, "block_size must be a positive multiple of 32"),
        ({"q": torch.ones(1, 129, 2, 64, requires_grad=True)}, neve.UnsupportedError, "gradient.*block_mask"),
    ],
)
def test_what_does_not_fit_is_refused(options, error, message):
    rows = {"q": torch.ones(1, 129, 2, 64), "k": torch.ones(1, 257, 2, 64), "v": torch.ones(1, 257, 2, 64)}
    with pytest.raises(error, match=message):
        neve.attention(**rows | {"block_mask": torch.ones(1, 2, 2, 3, dtype=torch.bool)} | options)
