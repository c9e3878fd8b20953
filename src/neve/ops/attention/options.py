"""From the attention operators' scalar options to a kernel's constants. Needs no framework."""

from neve.runtime.rules import SMALLEST_NORMAL, as_count, as_float

Window = tuple[int | None, int | None]

OPEN_WINDOW = 2**30 - 1


def kv_scale_constant(name: str, scale: float | None) -> float:
    return 1.0 if scale is None else as_float(name, scale, low=SMALLEST_NORMAL)


def softcap_constant(softcap: float | None) -> float:
    """0 stands for none, as it does in models' configurations."""
    if softcap is None or as_float("softcap", softcap, low=0) == 0:
        return 0.0
    return as_float("softcap", softcap, low=SMALLEST_NORMAL)


def window_sides(window: Window | None, causal: bool) -> tuple[int, int]:
    """How many keys a query sees before and after its own position."""
    if window is None:
        window = (None, None)
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be (left, right), not {window!r}")
    left, right = (OPEN_WINDOW if side is None else as_count("each side of window", side) for side in window)
    return min(left, OPEN_WINDOW), 0 if causal else min(right, OPEN_WINDOW)


def rope_constants(theta: float | None, scale: float, width: int) -> tuple[float, float]:
    """A theta of 0 stands for no RoPE."""
    if theta is None:
        return 0.0, 1.0
    if width % 2 != 0:
        raise ValueError(f"q has head dim {width}; with rope_theta it must be even")
    return as_float("rope_theta", theta, low=1), as_float("rope_scale", scale, low=SMALLEST_NORMAL)
