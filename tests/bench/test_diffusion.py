import dataclasses

import pytest
import torch

from neve.bench import diffusion
from tests.support.decoding import counted_operators

pytest.importorskip("diffusers", minversion="0.44")

from tests.diffusers.models import MODELS, error


@pytest.mark.parametrize("first", range(0, len(diffusion.CASES), 2), ids=lambda first: diffusion.CASES[first].title)
def test_both_sides_compute_the_same_and_only_one_runs_on_neve(first, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda block, **options: block)
    cases = [dataclasses.replace(case, grid=(1, 4, 4), text_tokens=8) for case in diffusion.CASES[first : first + 2]]
    settings = next(own for name, own in MODELS.values() if name == cases[0].model)
    calls, results = diffusion.make_calls(cases, True, "cpu", **settings), []
    for key, call in calls.items():
        with counted_operators() as operators:
            results.append(call()[-1].float())
        assert bool(operators["activation"]) == (key != "compiled")
    assert error(results[0], results[2]) < 0.01 and error(results[1], results[2]) < 0.04
