import pytest

from neve.ops.attention import plan
from neve.ops.attention.paged_attention import PAGED
from neve.runtime.shortcuts import Shortcuts


@pytest.fixture
def both_kernels(monkeypatch):
    """Sends the short requests of a small mixed batch to the decode kernel, as those of a large one are."""
    monkeypatch.setattr(plan, "_FEW_REQUESTS", 0)
    monkeypatch.setattr(PAGED, "_shortcuts", Shortcuts())
