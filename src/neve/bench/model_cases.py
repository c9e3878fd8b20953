"""The cases of a whole model's step. Needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelCase:
    """The sizes are Llama-3-8B's."""

    name: str
    requests: int
    queries: int
    context: int
    """The keys of each request, counting those of its queries."""
    layers: int = 32
    hidden: int = 4096
    intermediate: int = 14336
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    vocabulary: int = 128256
    input_sets: int = 1
    after_plain_kernel: bool = False

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden),
            "output": (self.hidden, self.heads * self.head_dim),
            "gate_up": (2 * self.intermediate, self.hidden),
            "down": (self.hidden, self.intermediate),
        }

    @property
    def bytes(self) -> int:
        """One read of the weights and of the cache."""
        cached = 2 * self.requests * self.context * self.kv_heads * self.head_dim
        return 2 * (
            self.layers * (sum(n * k for n, k in self.matrices.values()) + cached) + self.vocabulary * self.hidden
        )


SUITES = {
    "model": (
        *(ModelCase(f"decode, batch {requests}", requests, 1, 2048) for requests in (1, 16, 128)),
        ModelCase("prefill, 8192 tokens", 1, 8192, 8192),
    )
}
