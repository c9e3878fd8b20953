"""The recurrent layers' cases. Needs no torch."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RecurrentCase:
    name: str
    kind: str
    """"delta", "kda" for a decay of each channel, "scan", "conv" or "norm"."""
    requests: int
    length: int
    heads: int
    key_heads: int
    value_dim: int = 128
    key_dim: int = 128
    raw: bool = False
    """Whether a prompt's q, k and gates come as a model has them, and not ready as the peers' kernels want them."""
    convolves: bool = False
    """Whether a delta rule comes with its convolution."""
    channels_last: bool = True
    """The layout of the convolution's states: vLLM's, or else SGLang's."""
    input_sets: int | None = None
    after_plain_kernel: bool = False

    @property
    def tokens(self) -> int:
        return self.requests * self.length

    @property
    def channels(self) -> int:
        """Those of q, k and v together, which the convolution takes."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def bytes(self) -> int:
        """The inputs and results in bfloat16, and a read and a write of each state."""
        values = self.heads * self.value_dim
        conv_states = 12 * self.channels * self.requests
        if self.kind == "conv":
            return 4 * self.channels * self.tokens + conv_states
        if self.kind == "norm":
            return 6 * self.tokens * values
        decays = 4 * self.heads * self.key_dim * (self.kind == "kda")
        states = 8 * self.requests * values * self.key_dim + conv_states * self.convolves
        return self.tokens * (2 * (self.channels + values) + decays) + states


def _cases(model: str, kind: str, sizes: tuple[tuple[int, int], ...], **shape: Any) -> list[RecurrentCase]:
    names = [f"batch {requests}" if length == 1 else f"{requests} x {length}" for requests, length in sizes]
    return [RecurrentCase(f"{model}, {name}", kind, *size, **shape) for name, size in zip(names, sizes, strict=True)]


_SIZES = ((1, 8192), (8, 1024), (1, 1), (32, 1), (256, 1))
_FEW = ((1, 1), (4, 1))
_QWEN, _KIMI = {"heads": 32, "key_heads": 16}, {"heads": 32, "key_heads": 32}
_NEMOTRON = {"heads": 128, "key_heads": 8, "value_dim": 64}

SUITES = {
    "delta-rule": tuple(_cases("Qwen3-Next", "delta", _SIZES, **_QWEN)),
    "delta-rule-shapes": (
        *_cases("Qwen3-Next", "delta", ((1, 512), (64, 128), (32, 4)), **_QWEN),
        *_cases("Qwen3-Next, raw", "delta", _SIZES[:2], **_QWEN, raw=True),
        *_cases("Qwen3-Next, 16 heads", "delta", ((1, 8192),), heads=16, key_heads=8),
        *_cases("Qwen3-Next, 4 heads", "delta", ((1, 8192), (1, 131072)), heads=4, key_heads=2),
        *_cases("Kimi Linear", "kda", _SIZES, **_KIMI),
    ),
    "conv-delta-rule": (
        *_cases("Qwen3-Next", "delta", (*_FEW, (8, 1)), **_QWEN, convolves=True),
        *_cases("Qwen3-Next, SGLang's states", "delta", _FEW, **_QWEN, convolves=True, channels_last=False),
        *_cases("Qwen3.5, 48 heads", "delta", _FEW, heads=48, key_heads=16, convolves=True),
        *_cases("Qwen3.5, 64 heads", "delta", _FEW, heads=64, key_heads=16, convolves=True),
    ),
    "mamba": (
        *_cases("Nemotron-H", "scan", _SIZES, **_NEMOTRON),
        *_cases("Nemotron-H, 16 heads", "scan", ((1, 32768),), heads=16, key_heads=1, value_dim=64),
    ),
    "conv": (
        *_cases("Convolution", "conv", _SIZES, **_QWEN),
        *_cases("Gated norm", "norm", ((1, 8192), (32, 1)), **_QWEN),
    ),
}
