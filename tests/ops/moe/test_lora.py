"""Adapters."""

import pytest
import torch

import neve
from tests.support.accuracy import assert_within_bound
from tests.support.memory import Embedded, assert_same_bits, poisoned_allocations
from tests.support.products import BF16, FP16, Side, on


def by_torch(y, x, a, b, ids, scale, dtype):
    y = y.to(dtype, copy=True)
    for adapter in range(len(a)):
        low = (x[ids == adapter].double() @ a[adapter].double().T).to(dtype)
        y[ids == adapter] += scale * (low.double() @ b[adapter].double().T).to(dtype)
    return y


def run(device, y, *others, margin=8, **options):
    """On some columns of a wider tensor."""
    wider = Embedded(y.to(device), margin=margin)
    with poisoned_allocations():
        neve.lora_(wider.view, *on(device, others), **options)
    wider.assert_guards_intact()
    return wider.view.cpu()


@pytest.mark.curated
@pytest.mark.parametrize("rank", [8, 16, 24, 64])
@pytest.mark.parametrize(("tokens", "adapters"), [(1, 1), (33, 40), (700, 3)])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_each_token_gets_its_adapter(device, rank, tokens, adapters, dtype):
    shapes = (tokens, 520), (tokens, 1000), (adapters, rank, 1000), (adapters, 520, rank)
    (y, x, a, b), ids = (torch.randn(shape).to(dtype) for shape in shapes), torch.randint(-1, adapters, [tokens])
    arguments = y, x, a / 32, b / 4, ids
    result = run(device, *arguments, scale=0.7)
    assert_within_bound(result, by_torch(*arguments, 0.7, torch.float64), by_torch(*arguments, 0.7, dtype))
    assert_same_bits(result[ids < 0], y[ids < 0])


@pytest.mark.parametrize(("features", "margin"), [(201, 8), (200, 1)])
def test_columns_at_any_address_are_exact(device, features, margin):
    y, x, a, b = (Side(BF16).exact(*shape)[0] for shape in ((50, features), (50, 72), (4, 8, 72), (4, features, 8)))
    arguments = y, x, a, b, torch.randint(-2, 6, [50])
    assert torch.equal(
        run(device, *arguments, margin=margin, scale=2), by_torch(*arguments, 2, torch.float64).bfloat16()
    )


def test_what_is_refused():
    y, x, a, b = (
        torch.empty(shape, dtype=BF16, device="meta") for shape in ((5, 40), (5, 64), (3, 16, 64), (3, 40, 16))
    )
    ids = torch.empty(5, dtype=torch.int32, device="meta")
    with pytest.raises(ValueError, match=r"a must have shape \[3, 8, 64\]"):
        neve.lora_(y, x, a, b[..., :8], ids)
    with pytest.raises(ValueError, match=r"y must have shape \[5, 40\]"):
        neve.lora_(x, x, a, b, ids)
    with pytest.raises(neve.UnsupportedError, match="K is 4; on a GPU it must be a multiple of 8 for b"):
        neve.lora_(y, x, a[:, :4], b[..., :4], ids)
