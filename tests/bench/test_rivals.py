"""A suite's rival must do what neve's call does, here at small sizes."""

import dataclasses

import pytest
import torch

from neve.bench import fused, sampling
from neve.bench.cases import SUITES


@pytest.mark.parametrize("case", SUITES["fused"][1::4], ids=lambda case: case.name)
def test_a_fused_operator_and_its_parts(case):
    sizes = {"hidden": 128, "intermediate": 128, "heads": 2, "kv_heads": 1, "experts": 2 * case.layer.top_k}
    small, results = dataclasses.replace(case, layer=dataclasses.replace(case.layer, **sizes)), []
    for apart in (False, True):
        torch.manual_seed(0)
        results.append(fused.neve_call(fused.draw_inputs(small, "cpu"), apart=apart)().float())
    assert (results[0] - results[1]).norm() < 0.01 * results[1].norm()


@pytest.mark.parametrize("case", SUITES["logits"][::3], ids=lambda case: case.name)
def test_the_logits_operators_and_torchs(case, monkeypatch):
    monkeypatch.setattr(sampling, "compiled_for", lambda _, function: function)
    results = []
    for adapter in (sampling.neve_call, sampling.torch_call):
        torch.manual_seed(0)
        results.append(adapter(sampling.Inputs(case, torch.randn(3, 900)))())
    torch.testing.assert_close(*results)
