import pytest

from neve.ops.attention import select
from neve.ops.attention.decode import steps


@pytest.fixture
def both_kernels(patch_steps):
    """Sends the short requests of a small mixed batch to the decode kernel, as those of a large one are.

    A small batch of single queries goes there too. test_few_requests.py is for the cluster kernel.
    """
    patch_steps(steps, "_MOST_CLUSTERS", 0)
    patch_steps(select, "_FEW_REQUESTS", 0)
