"""The cache that repeated calls go through must hide nothing."""

import subprocess
import sys

import pytest
import torch

import neve
from neve.runtime import operator
from tests.support.dry_run import dry_run, shares_memory
from tests.support.gpus import H100
from tests.support.routing import OpRecorder
from tests.support.rows import Draw

pytestmark = pytest.mark.curated


@pytest.fixture
def launches():
    with dry_run(H100) as recorded:
        yield recorded


def prepared_count():
    return operator._prepare.cache_info().misses


@pytest.mark.parametrize("options", [{}, {"quant": "fp8"}, {"quant": "fp8", "quant_block": (1, 64)}], ids=str)
def test_a_repeated_call_skips_the_checks_but_takes_its_own_tensors(launches, options):
    for x in Draw("cpu")(3, 13, 192):
        launches.clear()
        out = neve.add_rms_norm_(x, residual := torch.ones_like(x), **options)
        first, last = launches[0].arguments, launches[-1].arguments
        assert first["x"] is x and first["residual"] is residual
        assert shares_memory(last["out"], out.data)
    assert prepared_count() == 1


def test_a_compiled_call_shares_the_cache_whatever_the_size(launches):
    compiled = torch.compile(neve.rms_norm, fullgraph=True, dynamic=True, backend="eager")
    for tokens in (4, 9, 4, 9):
        compiled(Draw("cpu")(tokens, 64))
    assert (len(launches), prepared_count()) == (4, 2)


def test_a_call_that_differs_in_anything_is_checked(launches):
    x, weight = Draw("cpu")(64, 64), torch.nn.Parameter(Draw("cpu")(64))
    with torch.no_grad():
        neve.rms_norm(x, weight)
        for arguments, options, message in (
            ((x.T, weight), {}, "must be contiguous"),
            ((x, weight.to("meta")), {}, "weight is on meta"),
            ((x, weight.to(torch.int16)), {}, "weight must be"),
            ((x, weight[:32]), {}, "weight must have shape"),
            ((x, weight), {"eps": -1.0}, "eps must be"),
            ((x, weight), {"eps": [1]}, "eps must be a number"),
        ):
            with pytest.raises((TypeError, ValueError), match=message):
                neve.rms_norm(*arguments, **options)
        neve.rms_norm(x.half(), weight.half())
    with pytest.raises(neve.UnsupportedError, match="weight requires a gradient"):
        neve.rms_norm(x, weight)
    assert [launched.variant["dtype"] for launched in launches] == ["bfloat16", "float16"]


def test_an_answer_does_not_depend_on_earlier_calls():
    logits = torch.randn(4, 8)
    neve.moe_route(logits, 2)
    with pytest.raises(TypeError, match="top_k must be an integer"):
        neve.moe_route(logits, 2.0)


def test_a_window_in_a_list_is_cached_as_a_tuple_is():
    q = torch.randn(1, 9, 2, 8)
    expected = neve.attention(q, q, q, window=(5, 0))
    hits, before = operator._prepare.cache_info().hits, prepared_count()
    assert torch.equal(neve.attention(q, q, q, window=[5, 0]), expected)
    assert (operator._prepare.cache_info().hits, prepared_count()) == (hits + 1, before)
    with pytest.raises(TypeError, match="window"):
        neve.attention(q, q, q, window=(5.0, 0))


def test_an_unaligned_view_may_follow_an_aligned_one(device):
    buffer = Draw(device)(1025)
    for x in (buffer[:-1].view(4, 256), buffer[1:].view(4, 256)):
        torch.testing.assert_close(neve.rms_norm(x), torch.nn.functional.rms_norm(x, [256], eps=1e-6))


def test_a_dispatch_mode_still_sees_the_op():
    neve.rms_norm(x := Draw("cpu")(4, 256))
    with OpRecorder() as recorded:
        neve.rms_norm(x)
    assert recorded.op.name() == "neve::rms_norm"


def test_the_log_names_each_new_signatures_launches(launches, monkeypatch, capsys):
    monkeypatch.setenv("NEVE_LOG", "1")
    for _ in range(2):
        neve.rms_norm(Draw("cpu")(4, 256), eps=0.5)
    call, launch = capsys.readouterr().err.splitlines()
    assert call.startswith("neve: rms_norm(") and "x: bfloat16[4, 256]" in call and call.endswith("for sm_90a")
    assert launch.startswith("  rms_norm[dtype=bfloat16") and "eps=0.5" in launch


def test_it_runs_without_torchs_private_names():
    program = """
import torch, torch._dynamo
names = ["_len_torch_dispatch_stack", "_are_functorch_transforms_active", "_is_tracing"]
hidden = {name: getattr(torch._C, name) for name in names}
for name in names:
    delattr(torch._C, name)
del torch._C._dynamo.guards._empty_strided_cuda
import neve.runtime.torch_private
vars(torch._C).update(hidden)  # torch itself needs them.
x = torch.full([2, 8], 3.0)
print(neve.runtime.torch_private.is_eager(), [neve.rms_norm(x, eps=0.0).sum().item() for _ in range(2)])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False [16.0, 16.0]"


@pytest.mark.parametrize("block", [(1, 128), (128, 128), None], ids=str)
def test_near_token_counts_share_their_checks_but_keep_their_shapes(device, block):
    x, w = (neve.quantize(Draw(device)(rows, 256), "fp8", block=block) for rows in (112, 128))
    expected = neve.linear(x, w, batch_invariant=True)

    def first_rows(count, scale_rows):
        scale = x.scale[:scale_rows] if block == (1, 128) else x.scale
        return neve.Quantized(x.data[:count], scale, format="fp8", block=block)

    for count in (100, 111, 97):
        pool = torch.full_like(expected, 7)
        neve.linear(first_rows(count, count), w, batch_invariant=True, out=pool[:count])
        assert (pool[count:] == 7).all()
        for result in (pool[:count], neve.linear(first_rows(count, count), w, batch_invariant=True)):
            torch.testing.assert_close(result, expected[:count])
    with pytest.raises(ValueError, match=r"out must have shape \[100, 128\]"):
        neve.linear(first_rows(100, 100), w, batch_invariant=True, out=expected)
    for scale_rows in (99, 112) if block == (1, 128) else ():
        with pytest.raises(ValueError, match=r"x\.scale must have shape \[100, 2\]"):
            neve.linear(first_rows(100, scale_rows), w, batch_invariant=True)
