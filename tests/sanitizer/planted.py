"""Run by test_job.py alone. Both tests pass by themselves; only a sanitizer tells them apart."""

import pytest
import torch

import neve

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("missing", [0, 16], ids=["sound", "overrun"])
def test_a_write(missing):
    x, out = torch.ones(4, 1024, device="cuda"), torch.empty(4, 1024, device="cuda")
    out.untyped_storage().resize_(out.nbytes - missing)
    assert neve.rms_norm(x, out=out) is out
