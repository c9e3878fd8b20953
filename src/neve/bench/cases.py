"""The table of cases. Needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class DecodeCase:
    name: str
    kv_lens: Sequence[int]
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    page_size: int = 16
    queries: int = 1
    fp8: bool = False
    input_sets: int | None = None
    """In place of the fewest that exceed L2."""
    after_plain_kernel: bool = False
    """Puts a tiny torch kernel before each call, and in its time, so that no call overlaps the one before."""

    @property
    def bytes(self) -> int:
        """The least that a call reads: every key and value once."""
        return 2 * sum(self.kv_lens) * self.kv_heads * self.head_dim * (1 if self.fp8 else 2)


SUITES = {
    "decode": (
        DecodeCase("1 x 32768", [32768]),
        DecodeCase("8 x 1024", [1024] * 8),
        DecodeCase("64 x 4096", [4096] * 64),
        DecodeCase("64 x 4096, FP8 cache", [4096] * 64, fp8=True),
        DecodeCase("256 x 1024", [1024] * 256),
        DecodeCase("2 x 32768 + 62 x 512", [32768] * 2 + [512] * 62),
    ),
    "decode-shapes": (
        DecodeCase("1 x 2048", [2048]),
        DecodeCase("8 x 1024, after a plain kernel", [1024] * 8, after_plain_kernel=True),
        DecodeCase("1 x 32768, after a plain kernel", [32768], after_plain_kernel=True),
        DecodeCase("8 x 1024, 40 sets of inputs", [1024] * 8, input_sets=40),
        DecodeCase("1 x 32768, 16 sets of inputs", [32768], input_sets=16),
        DecodeCase("512 x 128", [128] * 512),
        DecodeCase("48 x 100 to 7000", [100 + i * 1571 % 6901 for i in range(48)]),
        DecodeCase("32 x 2048, pages of 1", [2048] * 32, page_size=1),
        DecodeCase("32 x 4096, 4 queries", [4096] * 32, queries=4),
        DecodeCase("32 x 4096, 8 queries, 64/8 heads", [4096] * 32, heads=64, queries=8),
        DecodeCase("32 x 8192, 8/1 heads", [8192] * 32, heads=8, kv_heads=1),
        DecodeCase("16 x 2048, 32/32 heads", [2048] * 16, kv_heads=32),
        DecodeCase("64 x 2048, 64/8 heads, D 64", [2048] * 64, heads=64, head_dim=64),
        DecodeCase("16 x 4096, 16/8 heads, D 256", [4096] * 16, heads=16, head_dim=256),
    ),
}
