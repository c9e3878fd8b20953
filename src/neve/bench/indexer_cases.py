"""The indexer's cases, at DeepSeek V3.2's sizes. Needs no torch."""

from dataclasses import dataclass

HEADS, HEAD_DIM, PAGE_SIZE, CHOSEN = 64, 128, 64, 2048


@dataclass(frozen=True)
class IndexerCase:
    name: str
    operator: str
    requests: int
    queries: int
    keys: int
    input_sets: int | None = None
    after_plain_kernel: bool = False

    @property
    def bytes(self) -> int:
        """The scores that are seen, and to make them each FP8 key and its scale."""
        scores = self.queries * (self.keys - self.queries // 2) * 4
        return self.requests * (scores + (self.keys * (HEAD_DIM + 4) if self.operator == "index_scores" else 0))


_SIZES = {
    "1 x 131072": (1, 1, 2**17),
    "1 x 1048576": (1, 1, 2**20),
    "64 x 16384": (64, 1, 2**14),
    "32 x 131072, 2 queries": (32, 2, 2**17),
    "4096 queries to 16384 keys": (1, 4096, 2**14),
    "1024 queries to 131072 keys": (1, 1024, 2**17),
}
CASES = tuple(
    IndexerCase(f"{what}, {name}", operator, *sizes)
    for what, operator in (("scores", "index_scores"), ("top 2048", "top_k_indices"))
    for name, sizes in _SIZES.items()
)
