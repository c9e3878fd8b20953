"""Dense, additive, tree and packed masks."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import neve
from tests.support.batches import Batch, assert_unattended, attend, offsets
from tests.support.memory import assert_same_bits

pytestmark = pytest.mark.curated


def coins(*shape, device, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)).to(device) < 0.6


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(2, 8, 70, 301), (2, 1, 70, 301), (2, 1, 1, 301), (8, 1, 301), (70, 301), (301,), (2, 1, 70, 1), ()],
    ids=str,
)
def test_a_dense_mask_broadcasts(device, shape, dtype, causal):
    batch = Batch.random(device, [301] * 2, [70] * 2)
    mask = coins(*shape, device=device)
    if dtype != torch.bool:
        mask = (
            (3 * torch.randn(shape, generator=torch.Generator().manual_seed(1)))
            .to(device, dtype)
            .where(mask, -torch.inf)
        )
    results = attend(batch.dense(), mask=mask, causal=causal)
    batch.assert_matches(*results, masks=mask.expand(2, 8, 70, 301), causal=causal)


@pytest.mark.parametrize("width", [64, 192, 256, 512])
@pytest.mark.parametrize("shape", [(2, 1, 1, 301), (2, 8, 70, 301)], ids=str)
def test_masks_with_the_other_options_at_every_width(device, shape, width):
    batch = Batch.random(device, [301] * 2, [70] * 2, width=width, dtype=torch.float16)
    options = {"softcap": 4.0, "window": (200, 0), "sinks": torch.ones(8, device=device)}
    shown = coins(*shape, device=device)
    for mask in (shown, torch.where(shown, 0.5, -2.0).half()):
        batch.assert_matches(*attend(batch.dense(), mask=mask, **options), masks=mask, **options)


def test_a_row_that_a_mask_hides_whole_is_zeros(device):
    batch = Batch.random(device, [200], [5])
    shown = torch.ones(5, 200, dtype=torch.bool, device=device)
    shown[2] = False
    for mask in (shown, shown.float().log()):
        out, lse = attend(batch.dense(), mask=mask)
        assert_unattended(out[0, 2], lse[0, 2])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_types_lowest_value_hides_keys_and_a_row_of_it_is_their_mean(device, dtype):
    batch = Batch.random(device, [300], [5], heads=(2, 2))
    shown = coins(5, 300, device=device)
    shown[2], shown[3, :200] = False, False
    mask = torch.where(shown, 0, torch.finfo(dtype).min).to(dtype)
    out, lse = attend(batch.dense(), mask=mask, causal=False)
    torch.testing.assert_close(out[0, 2].float(), batch.v[0].float().mean(0), atol=1e-6, rtol=2**-8)
    others = [0, 1, 3, 4]
    Batch([batch.q[0][others]], batch.k, batch.v).assert_matches(
        out[0, others], lse[0, others], masks=[shown[others]], causal=False
    )


@pytest.mark.parametrize("additive", [False, True])
def test_masks_on_the_cpu_agree_with_torch(additive):
    arguments = Batch.random("cpu", [40] * 2, [9] * 2, width=20, dtype=torch.float32).dense()
    mask = torch.randn(2, 1, 9, 40) if additive else coins(8, 9, 40, device="cpu")
    expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in arguments.values()), mask, enable_gqa=True)
    torch.testing.assert_close(neve.attention(**arguments, mask=mask), expected.transpose(1, 2))


def ancestors(nodes, seed):
    """Of a random tree whose parents come before their children. Each node is its own ancestor."""
    rows, generator = torch.eye(nodes, dtype=torch.bool), torch.Generator().manual_seed(seed)
    for node in range(1, nodes):
        rows[node] |= rows[torch.randint(node, (), generator=generator)]
    return rows


@pytest.mark.usefixtures("both_kernels")
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(
    ("width", "cache_dtype"),
    [(64, None), (128, torch.float8_e4m3fn), (128, None), (256, None), (256, torch.float8_e5m2)],
    ids=str,
)
def test_draft_trees(device, width, cache_dtype, batch_invariant):
    kv_lens, q_lens = [700, 8, 33, 130, 3000, 260, 64], [7, 8, 1, 5, 16, 64, 40]
    batch = Batch.random(device, kv_lens, q_lens, width=width, cache_dtype=cache_dtype)
    trees = [ancestors(nodes, seed).to(device) for seed, nodes in enumerate(q_lens)]
    tree_mask = torch.cat([F.pad(tree, (0, 64 - len(tree))) for tree in trees])
    masks = [F.pad(tree, (keys - len(tree), 0), value=True) for tree, keys in zip(trees, kv_lens, strict=True)]
    batch.assert_matches(*attend(batch.paged(), tree_mask=tree_mask, batch_invariant=batch_invariant), masks=masks)


@pytest.mark.usefixtures("both_kernels")
def test_a_tree_mask_leaves_new_tokens_past_its_width_alone(device):
    batch = Batch.random(device, [100, 200, 2], [6, 90, 4])
    tree_mask = coins(100, 3, device=device)
    masks = [torch.ones(len(q), len(k), dtype=torch.bool, device=device) for q, k in zip(batch.q, batch.k, strict=True)]
    masks[0][:, 94:97], masks[1][:, 110:113], masks[2][:, :1] = tree_mask[:6], tree_mask[6:96], tree_mask[96:, 2:]
    batch.assert_matches(*attend(batch.paged(), tree_mask=tree_mask, causal=False), masks=masks, causal=False)


def test_a_chain_is_plain_verification(device):
    arguments = Batch.random(device, [300, 77], [4, 4]).paged()
    chain = torch.ones(4, 4, dtype=torch.bool, device=device).tril().repeat(2, 1)
    assert_same_bits(attend(arguments, tree_mask=chain), attend(arguments))


def packed(masks, device):
    parts = [torch.from_numpy(np.packbits(mask.cpu().numpy(), bitorder="little")) for mask in masks]
    return {"packed_mask": torch.cat(parts).to(device), "mask_offsets": offsets(map(len, parts), device)}


@pytest.mark.parametrize("layout", ["ragged", "paged"])
def test_packed_masks(device, layout):
    kv_lens, q_lens = [1, 301, 0, 77, 130], [1, 70, 2, 1, 3]
    batch = Batch.random(device, kv_lens, q_lens)
    masks = [coins(queries, keys, device=device) for queries, keys in zip(q_lens, kv_lens, strict=True)]
    arguments = {**getattr(batch, layout)(), **packed(masks, device)}
    results = attend(arguments, getattr(neve, f"{layout}_attention"), causal=False)
    batch.assert_matches(*results, masks=masks, causal=False)


def test_a_packed_mask_that_ends_early_hides_no_more(device):
    batch = Batch.random(device, [40, 40, 40], [3, 3, 3])
    masks = [coins(3, 40, device=device) for _ in range(3)]
    arguments = {**batch.ragged(), **packed(masks[:1], device)}
    arguments["mask_offsets"] = torch.tensor([-5, 10, 2**40, 0], device=device)
    masks[1][0], masks[1][1:], masks[2][:] = masks[0][2], True, True
    batch.assert_matches(*attend(arguments, neve.ragged_attention, causal=False), masks=masks, causal=False)
