"""The arguments that dense, ragged, paged and latent attention share, as either framework's arrays."""

from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from neve.ops.attention import rules
from neve.ops.attention.options import Window, kv_scale_constant, rope_constants, softcap_constant, window_sides
from neve.runtime.rules import as_count, as_float


class ArrayLike(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...
    def __getitem__(self, index: Any, /) -> Self: ...


A = TypeVar("A", bound=ArrayLike)


class Constants(NamedTuple):
    scale: float | None
    softcap: float
    left: int
    right: int
    batch_invariant: bool
    k_scale: float = 1.0
    v_scale: float = 1.0
    rope_theta: float = 0.0
    rope_scale: float = 1.0
    max_q_len: int | None = None

    def logit_scale(self, width: int) -> float:
        return float(width**-0.5) if self.scale is None else self.scale


class Inputs(NamedTuple, Generic[A]):
    q: A
    """Of rank 4 if dense."""
    k: A
    """Of rank 3 if ragged, and in MLA."""
    v: A
    sinks: A | None = None
    kv_lens: A | None = None
    q_offsets: A | None = None
    page_offsets: A | None = None
    """If ragged, the keys' offsets."""
    mask: A | None = None
    """If dense, any that broadcasts. Otherwise a tree's, or with `mask_offsets` a packed one."""
    alibi_slopes: A | None = None
    page_table: A | None = None
    k_scales: A | None = None
    v_scales: A | None = None
    mask_offsets: A | None = None
    q_tail: A | None = None
    """In MLA, the columns that follow q's."""
    k_tail: A | None = None
    k_block_scales: A | None = None
    v_block_scales: A | None = None

    def is_dense(self) -> bool:
        return len(self.q.shape) == 4

    def requests(self) -> int:
        return self.q.shape[0] if self.q_offsets is None else self.q_offsets.shape[0] - 1

    def out_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-1], self.v.shape[-1] * (1 if self.v_block_scales is None else 2))

    def with_all_axes(self) -> "Inputs[A]":
        """MLA's caches get an axis for their one head, and a dense mask those that it leaves to broadcasting."""
        if self.k_tail is not None:
            return self._replace(k=self.k[:, :, None], v=self.v[:, :, None], k_tail=self.k_tail[:, :, None])
        if self.mask is not None and self.is_dense():
            return self._replace(mask=self.mask[(None,) * (4 - len(self.mask.shape))])
        return self


# The fields for the arguments that users know by other names.
FIELDS = {
    "k_cache": "k",
    "v_cache": "v",
    "kv_offsets": "page_offsets",
    "tree_mask": "mask",
    "packed_mask": "mask",
    "k_scale": "k_scales",
    "v_scale": "v_scales",
    "q_latent": "q",
    "q_rope": "q_tail",
    "latent_cache": "k",
    "rope_cache": "k_tail",
}


def settle_constants(
    width: int, *, causal: bool, scale: float | None = None, window: Window | None = None,
    softcap: float | None = None, batch_invariant: bool = False, k_scale: float | None = None,
    v_scale: float | None = None, rope_theta: float | None = None, rope_scale: float = 1.0,
    max_q_len: int | None = None,
) -> Constants:  # fmt: skip
    """Checks the options that are not arrays. `width` is q's head dim."""
    return Constants(
        None if scale is None else as_float("scale", scale),
        softcap_constant(softcap),
        *window_sides(window, causal),
        bool(batch_invariant),
        kv_scale_constant("k_scale", k_scale),
        kv_scale_constant("v_scale", v_scale),
        *rope_constants(rope_theta, rope_scale, width),
        None if max_q_len is None else min(as_count("max_q_len", max_q_len), rules.MAX_QUERY_ROWS),
    )
