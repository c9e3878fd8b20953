"""The attention operators' cases. Needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from neve.ops.attention.kernels import LATENT_DIM, ROPE_DIM


@dataclass(frozen=True)
class AttentionCase:
    name: str
    kv_lens: Sequence[int]
    queries: int | Sequence[int] = 1
    kind: Literal["decode", "dense", "paged", "mixed", "latent", "backward"] = "decode"
    """Which operator runs, and beside which peers. Decode, paged and mixed are all `paged_attention`."""
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    v_dim: int | None = None
    page_size: int = 16
    causal: bool = True
    window: int | None = None
    softcap: float = 0.0
    fp8: bool = False
    tree: bool = False
    deterministic: bool = False
    input_sets: int | None = None
    """How many sets of inputs take turns. None is the fewest that exceed L2."""
    after_plain_kernel: bool = False
    """Puts a tiny torch kernel before each call, and in its time, so that no call overlaps the one before."""

    @property
    def q_lens(self) -> Sequence[int]:
        return [self.queries] * len(self.kv_lens) if isinstance(self.queries, int) else self.queries

    @property
    def value_dim(self) -> int:
        return self.v_dim or self.head_dim

    @property
    def bytes(self) -> int:
        """The least that a call reads: every key and value once."""
        width = self.head_dim + (0 if self.kind == "latent" else self.value_dim)
        return sum(self.kv_lens) * self.kv_heads * width * (1 if self.fp8 else 2)

    @property
    def flops(self) -> int:
        """Counts two products, or the backward pass's five, over the pairs of a query and a key that it sees."""
        pairs = 0
        for queries, keys in zip(self.q_lens, self.kv_lens, strict=True):
            for position in range(keys - queries, keys):
                first = 0 if self.window is None else max(position - self.window, 0)
                pairs += (position + 1 if self.causal else keys) - first
        if self.kind == "backward":
            return 2 * pairs * self.heads * (3 * self.head_dim + 2 * self.value_dim)
        return 2 * pairs * self.heads * (self.head_dim + self.value_dim)


def _prompts(kind: Any, batch: int, length: int, note: str = "", **shape: Any) -> AttentionCase:
    return AttentionCase(f"{batch} x {length}{', ' * bool(note)}{note}", [length] * batch, length, kind, **shape)


def _latent(name: str, kv_lens: Sequence[int], heads: int, queries: int = 1, page_size: int = 64) -> AttentionCase:
    return AttentionCase(
        f"{name}, {heads} heads", kv_lens, queries, "latent", heads, 1, LATENT_DIM + ROPE_DIM, LATENT_DIM, page_size
    )


def _of_128(kind: Literal["dense", "paged", "backward"]) -> tuple[AttentionCase, ...]:
    return (
        _prompts(kind, 16, 1024),
        _prompts(kind, 4, 4096),
        _prompts(kind, 1, 16384),
        _prompts(kind, 1, 8192, "32/32 heads, full", kv_heads=32, causal=False),
    )


_UNEVEN = [100 + i * 1571 % 6901 for i in range(48)]

SUITES = {
    "decode": (
        AttentionCase("1 x 32768", [32768]),
        AttentionCase("8 x 1024", [1024] * 8),
        AttentionCase("64 x 4096", [4096] * 64),
        AttentionCase("64 x 4096, FP8 cache", [4096] * 64, fp8=True),
        AttentionCase("256 x 1024", [1024] * 256),
        AttentionCase("2 x 32768 + 62 x 512", [32768] * 2 + [512] * 62),
    ),
    "decode-shapes": (
        AttentionCase("1 x 2048", [2048]),
        AttentionCase("8 x 1024, after a plain kernel", [1024] * 8, after_plain_kernel=True),
        AttentionCase("1 x 32768, after a plain kernel", [32768], after_plain_kernel=True),
        AttentionCase("8 x 1024, 40 sets of inputs", [1024] * 8, input_sets=40),
        AttentionCase("1 x 32768, 16 sets of inputs", [32768], input_sets=16),
        AttentionCase("512 x 128", [128] * 512),
        AttentionCase("48 x 100 to 7000", _UNEVEN),
        AttentionCase("32 x 2048, pages of 1", [2048] * 32, page_size=1),
        AttentionCase("32 x 4096, 4 queries", [4096] * 32, queries=4),
        AttentionCase("32 x 4096, 8 queries, 64/8 heads", [4096] * 32, heads=64, queries=8),
        AttentionCase("32 x 8192, 8/1 heads", [8192] * 32, heads=8, kv_heads=1),
        AttentionCase("16 x 2048, 32/32 heads", [2048] * 16, kv_heads=32),
        AttentionCase("64 x 2048, 64/8 heads, D 64", [2048] * 64, heads=64, head_dim=64),
        AttentionCase("16 x 4096, 16/8 heads, D 256", [4096] * 16, heads=16, head_dim=256),
    ),
    "prefill": (
        *_of_128("dense"),
        _prompts("dense", 4, 4096, "64/8 heads, D 64", heads=64, head_dim=64),
        _prompts("dense", 4, 4096, "16/8 heads, D 256", heads=16, head_dim=256),
    ),
    "prefill-shapes": (
        _prompts("dense", 1, 512),
        _prompts("dense", 1, 2048),
        _prompts("dense", 64, 256),
        _prompts("dense", 3, 3000, "28/4 heads", heads=28, kv_heads=4),
        _prompts("dense", 1, 8192, "8/1 heads", heads=8, kv_heads=1),
        _prompts("dense", 2, 4096, "32/32 heads, D 192 and 128", kv_heads=32, head_dim=192, v_dim=128),
        _prompts("dense", 1, 6144, "32/32 heads, D 64, full", kv_heads=32, head_dim=64, causal=False),
        _prompts("dense", 2, 4096, "64/8 heads, D 64, window 128", heads=64, head_dim=64, window=127),
        _prompts("dense", 2, 4096, "16/8 heads, D 256, soft cap", heads=16, head_dim=256, softcap=50.0),
        AttentionCase("6144 queries to 1024 keys, 32/32 heads, full", [1024], 6144, "dense", kv_heads=32, causal=False),
    ),
    "backward": _of_128("backward")[1::2],
    "backward-shapes": (
        *_of_128("backward")[::2],
        _prompts("backward", 4, 4096, "deterministic", deterministic=True),
        _prompts("backward", 1, 8192, "32/32, full, deterministic", kv_heads=32, causal=False, deterministic=True),
        _prompts("backward", 1, 2048),
        _prompts("backward", 3, 3000, "28/4 heads", heads=28, kv_heads=4),
        _prompts("backward", 1, 8192, "8/1 heads", heads=8, kv_heads=1),
        _prompts("backward", 4, 4096, "64/8 heads, D 64", heads=64, head_dim=64),
        _prompts("backward", 2, 4096, "32/32 heads, D 192 and 128", kv_heads=32, head_dim=192, v_dim=128),
        _prompts("backward", 4, 4096, "16/8 heads, D 256", heads=16, head_dim=256),
        _prompts("backward", 2, 8192, "window 1024", window=1023),
        _prompts("backward", 4, 4096, "soft cap", softcap=50.0),
    ),
    "prefill-paged": _of_128("paged"),
    "prefill-paged-shapes": (
        _prompts("paged", 4, 4096, "pages of 1", page_size=1),
        _prompts("paged", 4, 4096, "FP8 cache", fp8=True),
        AttentionCase("12 prompts of 100 to 7000", _UNEVEN[:12], _UNEVEN[:12], "paged"),
        AttentionCase("128 queries to 32768 keys", [32768], 128, "paged"),
        AttentionCase("600 queries to 16384 keys", [16384], 600, "paged"),
        AttentionCase("16 x 64 queries to 4096 keys", [4096] * 16, 64, "paged"),
    ),
    "mixed": (
        AttentionCase("64 x 4096 and a prompt of 2048", [4096] * 64 + [2048], [1] * 64 + [2048], "mixed"),
        AttentionCase("8 x 1024 and 512 queries to 4096 keys", [1024] * 8 + [4096], [1] * 8 + [512], "mixed"),
        AttentionCase("48 x 100 to 7000 and 4 prompts of 1024", _UNEVEN + [1024] * 4, [1] * 48 + [1024] * 4, "mixed"),
    ),
    "tree": (
        AttentionCase("8 x 1024, 8 nodes", [1024] * 8, 8, tree=True),
        AttentionCase("32 x 4096, 4 nodes", [4096] * 32, 4, tree=True),
        AttentionCase("8 x 2048, 64 nodes", [2048] * 8, 64, tree=True),
    ),
    "mla": (_latent("64 x 4096", [4096] * 64, 16), _latent("64 x 4096", [4096] * 64, 128)),
    "mla-shapes": (
        _latent("1 x 8192", [8192], 16),
        _latent("8 x 16384", [16384] * 8, 128),
        _latent("48 x 100 to 7000", _UNEVEN, 16),
        _latent("48 x 100 to 7000", _UNEVEN, 128),
        _latent("72 x 4096", [4096] * 72, 128),
        _latent("256 x 512", [512] * 256, 32),
        _latent("32 x 4096, 4 queries", [4096] * 32, 64, queries=4),
        _latent("64 x 4096, pages of 1", [4096] * 64, 16, page_size=1),
    ),
}
