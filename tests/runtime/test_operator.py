"""The shortcut that repeated eager calls take must hide nothing."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import neve
from neve.runtime import tensors
from tests.support.memory import assert_same_bits
from tests.support.rows import Draw

pytestmark = [pytest.mark.gpu, pytest.mark.no_memcheck, pytest.mark.curated]


@pytest.mark.parametrize("options", [{}, {"quant": "fp8"}, {"quant": "fp8", "quant_block": (1, 64)}], ids=str)
def test_a_repeated_call_skips_the_checks_but_not_the_work(monkeypatch, options):
    def run(x):
        out = neve.add_rms_norm_(x, residual := torch.ones_like(x), **options)
        return [residual, out] if not options else [residual, out.data, out.scale]

    first, second = Draw("cuda")(2, 13, 192)
    expected, other = run(first), run(second)
    monkeypatch.setattr(tensors, "describe", lambda *_: pytest.fail("checked again"))
    assert_same_bits(run(first), expected)
    assert not torch.equal(expected[1].float(), other[1].float())


def test_a_call_that_differs_in_anything_is_checked():
    x, weight = Draw("cuda")(64, 64), torch.nn.Parameter(Draw("cuda")(64))
    with torch.no_grad():
        neve.rms_norm(x, weight)
        for arguments, options, message in (
            ((x.T, weight), {}, "must be contiguous"),
            ((x, weight.cpu()), {}, "weight is on cpu"),
            ((x, weight.half()), {}, "weight must be bfloat16"),
            ((x, weight[:32]), {}, "weight must have shape"),
            ((x, weight), {"eps": -1.0}, "eps must be"),
            ((x, weight), {"eps": [1]}, "eps must be a number"),
        ):
            with pytest.raises((TypeError, ValueError), match=message):
                neve.rms_norm(*arguments, **options)
    with pytest.raises(neve.UnsupportedError, match="weight requires a gradient"):
        neve.rms_norm(x, weight)


def test_an_unaligned_view_may_follow_an_aligned_one():
    buffer = Draw("cuda")(1025)
    for x in (buffer[:-1].view(4, 256), buffer[1:].view(4, 256)):
        torch.testing.assert_close(neve.rms_norm(x), torch.nn.functional.rms_norm(x, [256], eps=1e-6))


def test_a_dispatch_mode_still_sees_the_op():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.name())
            return op(*args, **(kwargs or {}))

    x, names = Draw("cuda")(4, 256), []
    neve.rms_norm(x)
    with Names():
        neve.rms_norm(x)
    assert "neve::rms_norm" in names
