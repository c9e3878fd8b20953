import pytest

from neve.ops.attention import plan


@pytest.fixture
def both_kernels(monkeypatch):
    """Sends the short requests of a small mixed batch to the decode kernel, as those of a large one are."""
    monkeypatch.setattr(plan, "_FEW_REQUESTS", 0)
