"""The cases of grouped products, experts and adapters. Needs no torch."""

from dataclasses import dataclass

from neve.bench.gemm_cases import Side


@dataclass(frozen=True)
class MoeCase:
    name: str
    operator: str
    tokens: int
    experts: int = 128
    hidden: int = 2048
    width: int = 768
    """An expert's intermediate size, a grouped product's N, or an adapter's rank."""
    top_k: int = 8
    skew: float = 0.0
    """The deviation of a bias on each expert's logits, which have a deviation of 1."""
    x: Side = Side()  # noqa: RUF009
    w: Side = Side()  # noqa: RUF009
    input_sets: int | None = None
    after_plain_kernel: bool = False

    @property
    def flops(self) -> int:
        return 2 * self.tokens * self.top_k * self._weights

    @property
    def bytes(self) -> int:
        """One read of x and of the weights that even routing would reach, and one write of the result."""
        reached = self.experts * (
            1 if self.operator == "grouped_linear" else 1 - (1 - self.top_k / self.experts) ** self.tokens
        )
        written = self.width if self.operator == "grouped_linear" else self.hidden * (1 + (self.operator == "lora_"))
        return round(
            reached * self._weights * self.w.element_bytes
            + self.tokens * (self.hidden * self.x.element_bytes + 2 * written)
        )

    @property
    def _weights(self) -> int:
        return self.hidden * self.width * {"grouped_linear": 1, "lora_": 2, "moe": 3}[self.operator]


_FP8 = {"x": Side("fp8", (1, 128)), "w": Side("fp8", (128, 128))}
_FORMS = {"FP8 blocks": _FP8, "INT4": {"w": Side("int4", (1, 128))}, "MXFP4": {"w": Side("mxfp4")}}

SUITES = {
    "grouped": tuple(
        MoeCase(f"128 groups of {rows}", "grouped_linear", 128 * rows, width=1536, top_k=1) for rows in (4, 256)
    ),
    "moe": tuple(MoeCase(f"{tokens} tokens", "moe", tokens) for tokens in (1, 64, 4096)),
    "moe-shapes": (
        *(MoeCase(f"{tokens} tokens", "moe", tokens) for tokens in (8, 512, 1024)),
        *(MoeCase(f"{tokens} tokens, skewed", "moe", tokens, skew=1.0) for tokens in (64, 4096)),
        *(
            MoeCase(f"{tokens} tokens, {name}", "moe", tokens, x=form.get("x", Side()), w=form["w"])
            for name, form in _FORMS.items()
            for tokens in (1, 64, 4096)
        ),
        *(MoeCase(f"Mixtral, {tokens} tokens", "moe", tokens, 8, 4096, 14336, 2) for tokens in (16, 2048)),
    ),
    "lora": tuple(
        MoeCase(f"{tokens} tokens, rank {rank}", "lora_", tokens, 32, 4096, rank, 1)
        for tokens in (32, 4096)
        for rank in (16, 64)
    ),
}
