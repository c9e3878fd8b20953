"""The error bound that every operator owes."""

import torch


def assert_within_bound(actual, exact, plain, slack=0):
    """At most twice the largest error of `plain` PyTorch in the same precision, plus half a unit in the last place.

    `slack` is what each element may be off beside that.
    """
    assert (actual.shape, actual.dtype) == (exact.shape, plain.dtype)
    if actual.numel() == 0:
        return
    assert actual.double().isfinite().all(), "the result holds NaN or infinity"
    allowed = 2 * (plain.double() - exact).abs().max() + torch.finfo(actual.dtype).eps / 2 * exact.abs().max()
    error = ((actual.double() - exact).abs() - slack).max()
    assert error <= allowed, f"the largest error is {error:.3g}, against a bound of {allowed:.3g}"


def assert_lse_close(actual, exact):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double(), exact, atol=1e-4, rtol=1e-5)
