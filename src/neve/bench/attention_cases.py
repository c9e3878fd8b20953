"""The attention operators' cases. Needs no torch."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from neve.ops.attention.kernels import LATENT_DIM, ROPE_DIM

PACKED_ROW_BYTES = 656


@dataclass(frozen=True)
class AttentionCase:
    name: str
    kv_lens: Sequence[int]
    queries: int | Sequence[int] = 1
    kind: Literal["decode", "dense", "ragged", "paged", "mixed", "latent", "sparse", "backward"] = "decode"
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
    """Whether the cache is e4m3. A sparse case's is then packed."""
    in_8_bits: bool = False
    """Whether it has `precision="8bit"`. The queries of an e4m3 cache are then e4m3 too."""
    kept_blocks: float | None = None
    """The share of each query block's key blocks that a random block mask keeps."""
    sinks: bool = False
    tree: bool = False
    chosen: int = 0
    """How many of its request's keys a sparse query sees."""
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
        """The least that a call reads: every key and value that it sees, once."""
        width = self.head_dim + (0 if self.is_latent else self.value_dim)
        if self.chosen:
            return sum(self.q_lens) * self.chosen * (PACKED_ROW_BYTES if self.fp8 else 2 * width)
        seen = sum(
            keys if self.window is None else min(keys, self.window + queries)
            for queries, keys in zip(self.q_lens, self.kv_lens, strict=True)
        )
        return seen * self.kv_heads * width * (1 if self.fp8 else 2)

    @property
    def is_latent(self) -> bool:
        return self.kind in ("latent", "sparse")

    @property
    def flops(self) -> int:
        """Counts two products, or the backward pass's five, over the pairs of a query and a key that it sees."""
        pairs = 0
        for queries, keys in zip(self.q_lens, self.kv_lens, strict=True):
            for position in range(keys - queries, keys):
                first = 0 if self.window is None else max(position - self.window, 0)
                pairs += (position + 1 if self.causal else keys) - first
        pairs = round(pairs * (self.kept_blocks or 1))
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


def _sparse(name: str, requests: int, queries: int, heads: int) -> AttentionCase:
    """As in FlashMLA, decoding reads a packed cache, and a prompt one in 16 bits."""
    case = _latent(name, [16384] * requests, heads, queries)
    return replace(case, kind="sparse", chosen=2048, causal=False, fp8=queries == 1)


def _encoder(batch: int, length: int, heads: int, head_dim: int, kind: str = "dense") -> AttentionCase:
    note = f"{heads} heads, D {head_dim}, full{', ragged' * (kind == 'ragged')}"
    return _prompts(kind, batch, length, note, heads=heads, kv_heads=heads, head_dim=head_dim, causal=False)


def _between(count: int, shortest: int, longest: int) -> list[int]:
    """Lengths whose logarithms are spread evenly."""
    draws = random.Random(count)
    return [int(shortest * (longest / shortest) ** draws.random()) for _ in range(count)]


# The query and KV heads that one GPU has, and their width.
_MODELS = {
    "Qwen3-32B": (64, 8, 128),
    "Qwen3-8B": (32, 8, 128),
    "Qwen2.5-7B": (28, 4, 128),
    "Qwen3-32B TP4": (16, 2, 128),
    "Qwen3-235B TP4": (16, 1, 128),
    "GLM-4.5 TP8": (12, 1, 128),
    "Qwen3-Next": (16, 2, 256),
    "gpt-oss": (64, 8, 64),
    "FLUX": (24, 24, 128),
    "Wan": (12, 12, 128),
    "DeepSeek-V3 TP8": (16, 16, 192),
}


def _of_model(
    model: str, name: str, kv_lens: Sequence[int], queries: int | Sequence[int] | None = 1, **options: Any
) -> AttentionCase:
    """With None for `queries`, each request is a whole prompt."""
    q_lens = kv_lens if queries is None else queries
    kind = options.pop("kind", "decode" if isinstance(q_lens, int) and q_lens <= 4 else "paged")
    sinks = model == "gpt-oss" and kind != "backward"
    return AttentionCase(f"{model}, {name}", kv_lens, q_lens, kind, *_MODELS[model], sinks=sinks, **options)


_UNEVEN = [100 + i * 1571 % 6901 for i in range(48)]
_IN_8_BITS: dict[str, Any] = {"fp8": True, "in_8_bits": True}
_OF_DIFFUSION = tuple(
    _of_model(model, f"1 x {tokens}, full", [tokens], None, kind="dense", causal=False)
    for model, tokens in (("FLUX", 4608), ("Wan", 12000), ("Wan", 32760))
)
_LATENT = (
    _latent("1 x 16384", [16384], 16),
    _latent("32 x 500 to 9000", _between(32, 500, 9000), 16),
    _latent("128 x 2048", [2048] * 128, 16),
    _latent("64 x 3000, 2 queries", [3000] * 64, 16, queries=2),
    _latent("8 x 6000", [6000] * 8, 20),
    _latent("48 x 6000", [6000] * 48, 64),
    _latent("128 x 1000 to 12000", _between(128, 1000, 12000), 128),
    _latent("64 x 8192, 2 queries", [8192] * 64, 128, queries=2),
    _latent("4 x 3000", [3000] * 4, 128),
)

SUITES = {
    "decode": (
        _of_model("Qwen3-32B", "1 x 8192", [8192]),
        _of_model("Qwen3-32B", "16 x 3000", [3000] * 16),
        _of_model("Qwen3-32B", "96 x 200 to 6000", _between(96, 200, 6000)),
        _of_model("Qwen2.5-7B", "128 x 700", [700] * 128),
        _of_model("Qwen3-235B TP4", "32 x 1000 to 12000", _between(32, 1000, 12000)),
        _of_model("GLM-4.5 TP8", "4 x 3000", [3000] * 4),
        _of_model("Qwen3-Next", "24 x 8192", [8192] * 24),
        _of_model("gpt-oss", "16 x 6000", [6000] * 16),
        _of_model("gpt-oss", "64 x 3000, window 128", [3000] * 64, window=127),
        _of_model("Qwen3-32B", "8 x 8192, 4 queries", [8192] * 8, 4),
        _of_model("Qwen3-235B TP4", "32 x 6000, 4 queries", [6000] * 32, 4),
    ),
    "decode-shapes": (
        AttentionCase("1 x 32768", [32768]),
        AttentionCase("8 x 1024", [1024] * 8),
        AttentionCase("64 x 4096", [4096] * 64),
        AttentionCase("64 x 4096, FP8 cache", [4096] * 64, fp8=True),
        AttentionCase("256 x 1024", [1024] * 256),
        AttentionCase("2 x 32768 + 62 x 512", [32768] * 2 + [512] * 62),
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
        _of_model("FLUX", "1 x 4608, full", [4608], None, kind="dense", causal=False),
        _of_model("Wan", "1 x 32760, full", [32760], None, kind="dense", causal=False),
        _of_model("Qwen3-32B", "1 x 12000", [12000], None, kind="dense"),
    ),
    "attention-8bit": tuple(replace(case, in_8_bits=True) for case in _OF_DIFFUSION),
    "block-mask": (
        _OF_DIFFUSION[2],
        *(replace(_OF_DIFFUSION[2], name=f"1/{part} of its blocks", kept_blocks=1 / part) for part in (1, 2, 4, 8)),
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
    "backward": (
        _of_model("Qwen3-8B", "2 x 6144", [6144] * 2, None, kind="backward"),
        _of_model("Qwen2.5-7B", "8 x 1536", [1536] * 8, None, kind="backward"),
        _of_model("Wan", "1 x 12000, full", [12000], None, kind="backward", causal=False),
        _of_model("gpt-oss", "2 x 6000, no sinks", [6000] * 2, None, kind="backward"),
        _of_model("Qwen3-Next", "2 x 6144", [6144] * 2, None, kind="backward"),
        _of_model("DeepSeek-V3 TP8", "1 x 8192", [8192], None, kind="backward", v_dim=128),
    ),
    "backward-shapes": (
        *_of_128("backward")[1::2],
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
    "prefill-paged": (
        _of_model("Qwen3-32B", "1 x 1500", [1500], None),
        _of_model("Qwen3-32B", "8 x 60 to 2500", _between(8, 60, 2500), None),
        _of_model("Qwen3-32B", "2048 queries to 20000 keys", [20000], 2048),
        _of_model("Qwen3-32B", "the same in pages of 128", [20000], 2048, page_size=128),
        _of_model("Qwen3-32B", "60 decoding and 1024 to 4096", [*_between(60, 500, 6000), 4096], [1] * 60 + [1024]),
        _of_model("Qwen2.5-7B", "1 x 300", [300], None),
        _of_model("Qwen2.5-7B", "32 x 50 to 400", _between(32, 50, 400), None),
        _of_model("Qwen3-235B TP4", "8192 queries to 32768 keys", [32768], 8192),
        _of_model("Qwen3-Next", "2 x 3000", [3000] * 2, None),
        _of_model("gpt-oss", "2 x 3000", [3000] * 2, None),
        _of_model("gpt-oss", "2 x 3000, window 128", [3000] * 2, None, window=127),
    ),
    "attention-fp8": (
        _of_model("Qwen3-32B TP4", "4 prompts of 2000", [2000] * 4, None, **_IN_8_BITS),
        _of_model("Qwen3-32B", "2048 queries to 20000 keys", [20000], 2048, **_IN_8_BITS),
        _of_model("Qwen3-32B TP4", "48 x 6000, decoding", [6000] * 48, **_IN_8_BITS),
        _of_model("Qwen3-235B TP4", "32 x 6000, 4 queries", [6000] * 32, 4, **_IN_8_BITS),
    ),
    "prefill-paged-shapes": (
        *_of_128("paged"),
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
    "mla": _LATENT,
    "mla-fp8": tuple(replace(case, **_IN_8_BITS) for case in _LATENT),
    "sparse": (
        _sparse("64 decoding", 64, 1, 128),
        _sparse("8 decoding", 8, 1, 64),
        _sparse("4096 of a prompt", 1, 4096, 128),
        _sparse("4096 of a prompt", 1, 4096, 16),
    ),
    "mla-shapes": (
        _latent("64 x 4096", [4096] * 64, 16),
        _latent("64 x 4096", [4096] * 64, 128),
        _latent("1 x 8192", [8192], 16),
        _latent("8 x 16384", [16384] * 8, 128),
        _latent("48 x 100 to 7000", _UNEVEN, 16),
        _latent("48 x 100 to 7000", _UNEVEN, 128),
        _latent("72 x 4096", [4096] * 72, 128),
        _latent("256 x 512", [512] * 256, 32),
        _latent("32 x 4096, 4 queries", [4096] * 32, 64, queries=4),
        _latent("64 x 4096, pages of 1", [4096] * 64, 16, page_size=1),
    ),
    "attention-sweep": (
        *(_latent(f"131072 among {count} of 512", [512] * count + [131072], 16) for count in (255, 256, 1000)),
        *(_latent(f"{count} x 2048", [2048] * count, 128) for count in (256, 270)),
        *(_encoder(8, 1024, 16, head_dim) for head_dim in (64, 72, 80, 96, 128)),
        _encoder(50000, 9, 8, 64),
        _encoder(50000, 9, 8, 64, "ragged"),
        *(_encoder(2**17 // length, length, 12, 64) for length in (32, 64, 96, 197)),
        _encoder(2048, 64, 12, 128),
        AttentionCase("32 x 8192, 16/2 heads, D 512", [8192] * 32, heads=16, kv_heads=2, head_dim=512),
        AttentionCase("1 x 8192, 16/2 heads, D 512", [8192], heads=16, kv_heads=2, head_dim=512),
        AttentionCase("2000 x 300", [300] * 2000),
        AttentionCase("1 x 1000000", [10**6]),
        AttentionCase("64 x 4096, 48/1 heads", [4096] * 64, heads=48, kv_heads=1),
        AttentionCase("300 x 2048, 16 queries", [2048] * 300, 16, "paged"),
        _prompts("paged", 4, 4096, "64/8 heads, D 64, FP8 cache", heads=64, head_dim=64, fp8=True),
        _prompts("paged", 4, 4096, "16/8 heads, D 256, FP8 cache", heads=16, head_dim=256, fp8=True),
    ),
}
