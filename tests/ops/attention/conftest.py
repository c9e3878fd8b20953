import pytest

from neve.ops.attention import select


@pytest.fixture
def both_kernels(patch_steps):
    """Sends the short requests of a small mixed batch to the decode kernel, as those of a large one are."""
    patch_steps(select, "_FEW_REQUESTS", 0)
