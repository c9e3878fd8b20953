"""The exact choice of the largest scores, against NumPy."""

import numpy as np
import pytest
import torch

import neve
from tests.support.memory import Embedded, poisoned_allocations


def expected(scores, k, lens=None, starts=None):
    rows = []
    for i, row in enumerate(scores.double().cpu().numpy()):
        columns = np.arange(len(row))[max(starts[i], 0) if starts else 0 : max(lens[i], 0) if lens else None]
        columns = columns[row[columns] != -np.inf]
        best = columns[np.lexsort((columns, -np.nan_to_num(row[columns], posinf=1e300), ~np.isnan(row[columns])))][:k]
        rows.append([*sorted(best), *[-1] * (k - len(best))])
    return torch.tensor(rows, dtype=torch.int32)


def check(scores, k, **limits):
    out = Embedded(torch.full((len(scores), k), -7, dtype=torch.int32, device=scores.device))
    with poisoned_allocations():
        neve.top_k_indices(
            scores, k, out=out.view, **{name: torch.tensor(x).to(out.view) for name, x in limits.items()}
        )
    out.assert_guards_intact()
    assert torch.equal(out.view.cpu(), expected(scores, k, **limits))


def test_a_worked_example(device):
    scores = torch.tensor([[3, 1, 3, -torch.inf, 9, 3], [0, -torch.inf, -torch.inf, 5, -torch.inf, -torch.inf]])
    chosen = neve.top_k_indices(scores.to(device), 3)
    assert chosen.dtype == torch.int32 and chosen.tolist() == [[0, 2, 4], [0, 3, -1]]


@pytest.mark.curated
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("columns", "k"), [(1, 1), (100, 2048), (2049, 2048), (8193, 7), (30_000, 2048), (30_000, 9000)]
)
def test_sizes(device, dtype, columns, k):
    check(torch.randn(3, columns, device=device).to(dtype), k)


DISTRIBUTIONS = {
    "equal": torch.ones_like,
    "three values": lambda x: x.round().clamp(-1, 1),
    "close together": lambda x: 1000 + x / 64,
    "rising": lambda x: x.sort().values,
    "falling": lambda x: x.sort(descending=True).values,
    "both zeros": lambda x: (x > 2.5).float().where(x > 0, -0.0),
    "subnormal": lambda x: x * 1e-41,
    "mostly masked": lambda x: x.where(x > 2.2, -torch.inf),
    "not finite": lambda x: x.where(x < 2.5, torch.inf).where(x > -2.5, torch.nan),
}


@pytest.mark.curated
@pytest.mark.parametrize("columns", [20_000, 70_000])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_hard_distributions(device, name, columns):
    check(DISTRIBUTIONS[name](torch.randn(2, columns)).to(device), 1024)


def test_only_the_columns_between_the_limits_are_read(device):
    lens, starts = [0, -3, 5, 40_001, 90_000, 33_333, 700], [0, 0, 9, 3, -5, 30_001, 1]
    scores = torch.randn(7, 50_003, device=device)[:, 1:]
    for row, first, end in zip(scores, starts, lens, strict=True):
        row[: max(first, 0)], row[max(end, 0) :] = torch.nan, torch.nan
    check(scores, 512, lens=lens, starts=starts)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "columns"), [(2, 2**20 + 5), (300, 30_000)])
def test_long_rows_and_many(rows, columns):
    check(torch.randn(rows, columns, device="cuda"), 2048)


@pytest.mark.parametrize(("shape", "k"), [((2, 0), 3), ((2, 5), 0)])
def test_nothing_to_choose(device, shape, k):
    assert neve.top_k_indices(torch.zeros(shape, device=device), k).tolist() == [[-1] * k] * 2


def test_a_negative_k_is_refused():
    with pytest.raises(ValueError, match="k must"):
        neve.top_k_indices(torch.zeros(2, 5), -1)
