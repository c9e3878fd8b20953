"""The cases of grouped products, experts and adapters. Needs no torch."""

from dataclasses import dataclass
from typing import Any

from neve.bench.gemm_cases import SWEPT_TOKENS, Side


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
    """A layer of experts is given bfloat16, and its time includes quantising that."""
    w: Side = Side()  # noqa: RUF009
    input_sets: int | None = None
    after_plain_kernel: bool = False
    gpt_oss: bool = False
    """Whether the experts have gpt-oss's biases, activation and interleaved rows."""
    beside_wider: bool = False
    """Whether its only peers are neve itself, with weights of wider formats."""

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


_BLOCKS, _MXFP4, _INT4 = Side("fp8", (128, 128)), Side("mxfp4"), Side("int4", (1, 128))
_FP8_TOKENS = Side("fp8", (1, 128))
_FORMS = {"FP8 blocks": (_FP8_TOKENS, _BLOCKS), "INT4": (Side(), _INT4), "MXFP4": (Side(), _MXFP4)}
# The experts, hidden size, intermediate size and top-k that one GPU has, with tensor parallelism where it is named.
_LAYERS = {
    "Qwen3-235B TP4": (128, 4096, 384, 8),
    "Qwen3-Next TP2": (512, 2048, 256, 10),
    "DeepSeek-V3 TP8": (256, 7168, 256, 8),
    "MiniMax-M2 TP4": (256, 3072, 384, 8),
    "gpt-oss-120b": (128, 2880, 2880, 4),
    "Kimi-K2 TP8": (384, 7168, 256, 8),
    "Qwen3-30B-A3B": (128, 2048, 768, 8),
    "Mixtral TP4": (8, 4096, 3584, 2),
}
_TOKENS = (1, 16, 128, 1024, 8192)


def _layers(model: str, counts: tuple[int, ...] = _TOKENS, note: str = "", **options: Any) -> tuple[MoeCase, ...]:
    options["gpt_oss"] = model.startswith("gpt-oss")
    # The sets share the weights, and a few tokens reach few of them.
    return tuple(
        MoeCase(f"{model}{note}, {n}", "moe", n, *_LAYERS[model], input_sets=8 if n <= 16 else None, **options)
        for n in counts
    )


SUITES = {
    "grouped": tuple(
        MoeCase(f"128 groups of {rows}", "grouped_linear", 128 * rows, width=1536, top_k=1) for rows in (4, 256)
    ),
    "grouped-fp8": tuple(
        MoeCase(f"32 groups of {m} x {n} x {k}", "grouped_linear", 32 * m, 32, k, n, 1, x=_FP8_TOKENS, w=_BLOCKS)
        for m, n, k in ((128, 4096, 7168), (512, 4096, 7168), (512, 7168, 2048))
    ),
    "moe": _layers("Qwen3-235B TP4") + _layers("Qwen3-Next TP2"),
    "moe-fp8": _layers("DeepSeek-V3 TP8", x=_FP8_TOKENS, w=_BLOCKS)
    + _layers("MiniMax-M2 TP4", x=_FP8_TOKENS, w=_BLOCKS),
    "moe-w4": (
        *_layers("gpt-oss-120b", note=", MXFP4", w=_MXFP4),
        *_layers("Kimi-K2 TP8", note=", INT4 by 32", w=Side("int4", (1, 32))),
        *_layers("Qwen3-235B TP4", _TOKENS[::2], ", INT4 by 128", w=_INT4),
    ),
    "moe-w4a8": _layers("gpt-oss-120b", x=Side("fp8", (1, -1)), w=_MXFP4),
    "moe-shapes": (
        *(MoeCase(f"{tokens} tokens", "moe", tokens) for tokens in (1, 64, 512, 4096)),
        *(MoeCase(f"{tokens} tokens, skewed", "moe", tokens, skew=1.0) for tokens in (64, 4096)),
        *(
            MoeCase(f"{tokens} tokens, {name}", "moe", tokens, x=x, w=w)
            for name, (x, w) in _FORMS.items()
            for tokens in (64, 4096)
        ),
        *(MoeCase(f"Mixtral, {tokens} tokens", "moe", tokens, 8, 4096, 14336, 2) for tokens in (16, 2048)),
    ),
    "moe-sweep": tuple(
        case
        for model in ("Qwen3-30B-A3B", "Mixtral TP4")
        for case in _layers(model, SWEPT_TOKENS, w=_INT4, beside_wider=True)
    ),
    "lora": tuple(
        MoeCase(f"{tokens} tokens, rank {rank}", "lora_", tokens, 32, 4096, rank, 1)
        for tokens in (32, 4096)
        for rank in (16, 64)
    ),
}
