"""The sampling operators' cases. Needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_USUAL_SPREAD = 3.0


@dataclass(frozen=True)
class SamplingCase:
    name: str
    batch: int
    options: Mapping[str, Any]
    spread: float = _USUAL_SPREAD
    """The logits' standard deviation."""
    vocabulary: int = 128256
    dtype: str = "float32"
    operator: str = "sample"
    input_sets: int | None = None
    after_plain_kernel: bool = False

    @property
    def bytes(self) -> int:
        """One read of the logits, and one write of any probabilities."""
        read, written = 4 if self.dtype == "float32" else 2, 4 * (self.operator == "sampling_probs")
        return self.batch * self.vocabulary * (read + written)


def _cases(what: str, batches: tuple[int, ...], options: Mapping[str, Any], **shape: Any) -> list[SamplingCase]:
    return [SamplingCase(f"{what}, batch {batch}", batch, options, **shape) for batch in batches]


_P, _K_AND_P = {"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}
_BOTH = {"top-k 50 and top-p 0.9": _K_AND_P, "top-p 0.9": _P}

SUITES = {
    "sampling": tuple(case for what, options in _BOTH.items() for case in _cases(what, (1, 64, 256), options)),
    "sampling-spreads": tuple(
        case
        for shape, spread in (("flat", 0.1), ("peaked", 12.0))
        for what, options in _BOTH.items()
        for case in _cases(f"{shape}, {what}", (1, 256), options, spread=spread)
    ),
    "sampling-shapes": (
        *_cases("no filter", (64,), {}),
        *_cases("top-k 1000 and top-p 0.9", (64,), {"top_k": 1000, "top_p": 0.9}),
        *_cases("top-p 0.3", (64,), {"top_p": 0.3}),
        *_cases("min-p 0.05", (64,), {"min_p": 0.05}),
        *_cases("equal logits, top-k 50 and top-p 0.9", (64,), _K_AND_P, spread=0.0),
        *_cases("262144 bfloat16, top-k 50 and top-p 0.9", (64,), _K_AND_P, vocabulary=262144, dtype="bfloat16"),
        *_cases("50257 tokens, top-p 0.9", (64,), _P, vocabulary=50257),
        *_cases("softmax", (1, 256), {}, operator="sampling_probs"),
        *_cases("probabilities after top-p 0.9", (1, 256), _P, operator="sampling_probs"),
    ),
    "logits": (
        *_cases(
            "penalties", (1, 64, 256), {"repetition": 1.1, "frequency": 0.2, "presence": 0.3}, operator="penalize_"
        ),
        *_cases("20 log-probabilities", (1, 64, 256), {"n": 20}, operator="top_logprobs"),
    ),
}
