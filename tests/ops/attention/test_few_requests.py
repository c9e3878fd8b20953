"""Very few short requests of one query, which on Hopper take the cluster kernel."""

import math

import pytest
import torch

import neve
from tests.support.batches import Batch, assert_unattended, attend
from tests.support.dry_run import dry_run
from tests.support.gpus import H100
from tests.support.late_indices import assert_indices_are_read_late
from tests.support.memory import Embedded, assert_same_bits

pytestmark = pytest.mark.curated
BF16, FP16 = torch.bfloat16, torch.float16
# Blocks without keys, with a part of a step, and with one step or several.
LENGTHS = [1, 17, 130, 1024, 1025, 2900]


@pytest.mark.nvcc
@pytest.mark.parametrize(("table_width", "window", "takes"), [(256, None, True), (257, None, False), (999, 99, True)])
def test_the_choice_goes_by_the_keys_that_a_query_could_see(monkeypatch, table_width, window, takes):
    monkeypatch.delenv("NVCC_APPEND_FLAGS", raising=False)  # The compile tests then have this module.
    with dry_run(H100) as launches:
        neve.paged_attention(**Batch.random("cpu", LENGTHS).paged(table_width=table_width), window=(window, 0))
    assert [launched.arguments["partials"] is None for launched in launches] == [takes]


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("width", "v_width"), [(128, 128), (64, 64), (8, 8), (72, 24), (40, 120)])
def test_any_head_dims(device, dtype, width, v_width):
    Batch.random(device, LENGTHS, width=width, v_width=v_width, dtype=dtype).check()


@pytest.mark.parametrize("heads", [(1, 1), (8, 8), (9, 3), (28, 4), (64, 8)], ids=str)
def test_any_group_of_up_to_eight(device, heads):
    Batch.random(device, [700, 33], heads=heads).check()


@pytest.mark.parametrize("page_size", [1, 3, 48, 1000])
@pytest.mark.parametrize("layout", [{}, {"flat": True, "head_major": True}], ids=["table", "flat-head-major"])
def test_the_layout_does_not_change_a_bit(device, page_size, layout):
    batch = Batch.random(device, [1100, 50])
    arguments = batch.paged(page_size, **layout)
    assert_same_bits(attend(arguments | {"page_table": arguments["page_table"].long()}), batch.check())


@pytest.mark.parametrize(
    "options",
    [{"scale": -0.1}, {"scale": 0.0}, {"softcap": 2.0}, {"window": (0, 0)}, {"window": (200, 7)}, {"v_scale": 3}],
    ids=str,
)
def test_options(device, options):
    Batch.random(device, LENGTHS).check(**options)


def test_sinks_and_scales_for_each_head(device):
    sinks = torch.tensor([-200, -3, 0, 1, 4, 9, 200, -torch.inf], device=device)
    scales = torch.tensor([0.5, 2], device=device)
    Batch.random(device, [0, 5, 3000]).check(sinks=sinks, k_scale=scales, v_scale=scales.flip(0), softcap=30.0)


def test_no_keys_give_zero_and_nothing_is_written_beside_the_result(device):
    arguments = Batch.random(device, [0, 70], width=72).paged()
    out = Embedded(arguments["q"], margin=8)
    _, lse = neve.paged_attention(**arguments, out=out.view, return_lse=True)
    assert_unattended(out.view[:1], lse[:1])
    out.assert_guards_intact()


@pytest.mark.parametrize("page", [-1, 99, 2**32 + 1])
def test_pages_out_of_range_are_masked_and_lengths_clamped(device, page):
    batch = Batch.random(device, [208, 10])
    arguments = batch.paged(pages=99)
    arguments |= {"page_table": arguments["page_table"].long(), "kv_lens": torch.tensor([2**40, 10], device=device)}
    present = [torch.ones(len(k), dtype=torch.bool, device=device) for k in batch.k]
    for request, index in ((0, 0), (0, 5), (1, 0)):
        arguments["page_table"][request, index] = page
        present[request][16 * index : 16 * index + 16] = False
    batch.assert_matches(*attend(arguments), masks=present)


@pytest.mark.parametrize("value", [64, 2**20])
def test_hugely_negative_logits_are_not_taken_for_masked(device, value):
    batch = Batch.random(device, [2051], heads=(16, 4))
    batch.q[0].fill_(value), batch.k[0].fill_(-value)
    out, lse = attend(batch.paged())
    mean = batch.v[0].double().mean(0).repeat_interleave(4, dim=0)
    torch.testing.assert_close(out.double(), mean.expand_as(out), atol=1e-6, rtol=2**-8)
    torch.testing.assert_close(lse, torch.full_like(lse, -value * value * 128**0.5 + math.log(2051)))


def test_a_leading_key_does_not_round_the_others_away_in_float16(device):
    batch = Batch.random(device, [4000], heads=(4, 4), dtype=FP16)
    batch.q[0].fill_(0)[..., 0], batch.k[0].fill_(0)[0, :, 0], batch.v[0].fill_(256)[0] = 1, 18, 0
    others = 3999 * math.exp(-18)
    out = neve.paged_attention(**batch.paged(), scale=1.0)
    torch.testing.assert_close(out, torch.full_like(out, 256 * others / (1 + others)), rtol=2**-9, atol=0)


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize("changed", ["kv_lens", "page_offsets", "page_table"])
def test_indices_may_be_written_by_the_kernel_just_before(changed):
    batch = Batch.random("cuda", [2000, 60, 900], heads=(8, 8))
    arguments = batch.paged(flat=True)
    batch.check(arguments)
    assert_indices_are_read_late(arguments, changed)
