"""The arguments that dense, ragged, paged and latent attention share. Needs no framework."""

from typing import Any, Generic, Literal, NamedTuple

from neve.ops.kv_cache.checks import kv_scale_constant
from neve.runtime.checks import SMALLEST_NORMAL, as_choice, as_count, as_float
from neve.runtime.records import A, Hint, Output, Rows, Strided

Window = tuple[int | None, int | None]
Precision = Literal["8bit"]
Layout = Literal["dense", "ragged", "paged", "latent"]

OPEN_WINDOW = 2**30 - 1
LOWEST_BIAS = -1e38
"""A finite entry of an additive mask counts as no less."""
DIFFERENTIABLE = ("q", "k", "v", "sinks")


class Inputs(NamedTuple, Generic[A]):
    q: Rows[A]
    k: Rows[A]
    """The cache, if there is a page table. In MLA it is the latent cache, and so is v."""
    v: Rows[A]
    sinks: Strided[A] | None = None
    alibi_slopes: Strided[A] | None = None
    q_offsets: Strided[A] | None = None
    kv_offsets: Strided[A] | None = None
    kv_lens: Strided[A] | None = None
    page_table: Strided[A] | None = None
    page_offsets: Strided[A] | None = None
    mask: Rows[A] | None = None
    tree_mask: Rows[A] | None = None
    packed_mask: Rows[A] | None = None
    mask_offsets: Strided[A] | None = None
    k_scales: Strided[A] | None = None
    v_scales: Strided[A] | None = None
    k_block_scales: Rows[A] | None = None
    v_block_scales: Rows[A] | None = None
    q_rope: Rows[A] | None = None
    """Always given in MLA, if only with a width of 0."""
    rope_cache: Rows[A] | None = None
    indices: Strided[A] | None = None
    block_mask: Strided[A] | None = None

    @property
    def layout(self) -> Layout:
        """Each of these fields is required by one operator, and taken by none before it in this list."""
        if self.q_rope is not None:
            return "latent"
        return "paged" if self.page_table is not None else "ragged" if self.kv_offsets is not None else "dense"

    def requests(self) -> int:
        x: Any = self
        count: int = x.q.shape[0] if x.q_offsets is None else x.q_offsets.shape[0] - 1
        return count

    def out_shape(self) -> tuple[int, ...]:
        x: Any = self
        if x.q_rope is not None:
            return tuple(x.q.shape)
        return (*x.q.shape[:-1], x.v.shape[-1] * (1 if x.v_block_scales is None else 2))


class Options(NamedTuple):
    """The options as the caller gave them."""

    causal: bool
    scale: float | None = None
    window_left: int | None = None
    window_right: int | None = None
    softcap: float | None = None
    batch_invariant: bool = False
    k_scale: float | None = None
    v_scale: float | None = None
    rope_theta: float | None = None
    rope_scale: float = 1.0
    max_q_len: Hint[int] | None = None
    deterministic: bool = False
    precision: str | None = None
    block_size: int = 128


class Attention(NamedTuple, Generic[A]):
    x: Inputs[A]
    options: Options
    return_lse: bool
    out: Output[A] = None
    lse: Output[A] = None


class Constants(NamedTuple):
    """The options as the kernels take them. 0 stands for no soft cap and for no RoPE."""

    scale: float
    softcap: float
    left: int
    right: int
    batch_invariant: bool
    k_scale: float
    v_scale: float
    rope_theta: float
    rope_scale: float
    max_q_len: int | None
    deterministic: bool
    allows_8_bits: bool = False
    block_size: int = 128


def public_names(**renamed: str) -> dict[str, str]:
    """What callers know the fields of `Attention` by. `renamed` are one operator's own names for some inputs."""
    names = {f"x.{name}": name for name in Inputs._fields} | {f"options.{name}": name for name in Options._fields}
    renamed = {"k_scales": "k_scale", "v_scales": "v_scale"} | renamed
    sides = dict.fromkeys(("options.window_left", "options.window_right"), "each side of window")
    return names | sides | {f"x.{field}": name for field, name in renamed.items()}


def window_sides(window: Window | None) -> Window:
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be (left, right), not {window!r}")
    return window


def settle_constants(options: Options, head_dim: int) -> Constants:
    """Checks the options, and fills in their defaults."""
    left, right = (
        OPEN_WINDOW if side is None else min(as_count("each side of window", side), OPEN_WINDOW)
        for side in (options.window_left, options.window_right)
    )
    # Models' configurations say 0 for no cap.
    has_cap = options.softcap is not None and as_float("softcap", options.softcap, low=0) != 0
    has_rope = options.rope_theta is not None
    if has_rope and head_dim % 2 != 0:
        raise ValueError(f"q has head dim {head_dim}; with rope_theta it must be even")
    if not 0 < (block_size := as_count("block_size", options.block_size)) <= OPEN_WINDOW or block_size % 32:
        raise ValueError(f"block_size must be a positive multiple of 32 below 2^30, not {block_size}")
    return Constants(
        scale=head_dim**-0.5 if options.scale is None else as_float("scale", options.scale),
        softcap=as_float("softcap", options.softcap, low=SMALLEST_NORMAL) if has_cap else 0.0,
        left=left,
        right=0 if options.causal else right,
        batch_invariant=bool(options.batch_invariant),
        k_scale=kv_scale_constant("k_scale", options.k_scale),
        v_scale=kv_scale_constant("v_scale", options.v_scale),
        rope_theta=as_float("rope_theta", options.rope_theta, low=1) if has_rope else 0.0,
        rope_scale=as_float("rope_scale", options.rope_scale, low=SMALLEST_NORMAL) if has_rope else 1.0,
        max_q_len=None if options.max_q_len is None else as_count("max_q_len", options.max_q_len),
        deterministic=bool(options.deterministic),
        allows_8_bits=options.precision is not None and as_choice("precision", options.precision, ["8bit"]) == "8bit",
        block_size=block_size,
    )
