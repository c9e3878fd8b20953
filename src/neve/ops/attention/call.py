"""The arguments of the attention ops. Dense, ragged, paged and latent attention share them."""

from typing import NamedTuple

from torch import Tensor


class Call(NamedTuple):
    q: Tensor
    """Of rank 4 if dense."""
    k: Tensor
    """Of rank 3 if ragged, and in MLA."""
    v: Tensor
    page_table: Tensor | None
    kv_lens: Tensor | None
    q_offsets: Tensor | None
    page_offsets: Tensor | None
    """If ragged, the keys' offsets."""
    sinks: Tensor | None
    k_scales: Tensor | None
    v_scales: Tensor | None
    mask: Tensor | None
    """If dense, any that broadcasts. Otherwise a tree's, or with `mask_offsets` a packed one."""
    mask_offsets: Tensor | None
    alibi_slopes: Tensor | None
    q_tail: Tensor | None
    """In MLA, the columns that follow q's."""
    k_tail: Tensor | None
    k_block_scales: Tensor | None
    v_block_scales: Tensor | None
    out: Tensor
    lse: Tensor | None
    scale: float | None
    softcap: float
    k_scale: float
    v_scale: float
    left: int
    right: int
    batch_invariant: bool
    rope_theta: float
    rope_scale: float
    max_q_len: int | None

    def logit_scale(self) -> float:
        return float(self.q.shape[-1] ** -0.5) if self.scale is None else self.scale

    def with_kv_heads(self) -> "Call":
        """MLA's caches get an axis for their one head."""
        if self.k_tail is None:
            return self
        return self._replace(k=self.k.unsqueeze(2), v=self.v.unsqueeze(2), k_tail=self.k_tail.unsqueeze(2))

    def dense_mask(self) -> Tensor | None:
        batch, queries, heads, _ = self.q.shape
        return None if self.mask is None else self.mask.expand(batch, heads, queries, self.k.shape[1])


INPUTS = Call._fields[: Call._fields.index("out")]
SCHEMA = (
    f"(Tensor q, Tensor k, Tensor v, {', '.join(f'Tensor? {name}' for name in INPUTS[3:])}, Tensor(a!) out, "
    "Tensor(b!)? lse, float? scale, float softcap, float k_scale, float v_scale, SymInt left, SymInt right, "
    "bool batch_invariant, float rope_theta, float rope_scale, SymInt? max_q_len) -> ()"
)
