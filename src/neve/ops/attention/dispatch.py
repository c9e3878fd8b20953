"""Which kernels serve an attention call, and what each is given. Needs no framework."""

import math
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from neve.build.kernel import Kernel, Variant
from neve.ops.attention import plan
from neve.ops.attention.call import ArrayLike, Constants, Inputs
from neve.ops.attention.kernels import ATTENTION_BACKWARD, PAGED_ATTENTION, PREFILL_ATTENTION
from neve.ops.attention.options import OPEN_WINDOW
from neve.runtime.card import Card
from neve.runtime.rules import Allocation

_SHARED_INPUTS = (
    "q", "k", "v", "page_table", "kv_lens", "q_offsets", "page_offsets", "sinks", "k_scales", "v_scales", "mask"
)  # fmt: skip
_PREFILL_INPUTS = "mask_offsets", "alibi_slopes", "q_tail", "k_tail", "k_block_scales", "v_block_scales"


class Launch(NamedTuple):
    """The export takes the inputs, then the output and the LSE and any gradients of them, then the allocations, then
    the scalars. It holds no array, so it serves every call of the same shapes."""

    kernel: Kernel
    variant: Variant
    inputs: Callable[[Inputs[Any]], tuple[Any, ...]]
    allocations: tuple[Allocation | None, ...]
    scalars: tuple[Any, ...]


def forward_launches(x: Inputs[Any], c: Constants, card: Card) -> Iterator[Launch]:
    """With two, each writes the rows of its own requests."""
    if (decoded := decoded_queries(x, c)) > 0:
        yield _decode(x, c, card, decoded)
    if decoded < plan.ALL_QUERIES:
        yield _prefill(x, c, card, decoded + 1)


def decoded_queries(x: Inputs[Any], c: Constants) -> int:
    """A request of up to so many queries goes to the decode kernel."""
    if x.page_table is None or c.rope_theta or any(getattr(x, name) is not None for name in _PREFILL_INPUTS):
        return 0
    tokens, heads, width = x.q.shape
    if plan.decode_dim(width, x.v.shape[3]) is None:
        return 0
    if x.q_offsets is None:
        return plan.ALL_QUERIES
    return plan.decode_queries(
        requests=x.requests(), tokens=tokens, group=heads // x.k.shape[2], fp8=x.k.dtype.itemsize == 1,
        max_q_len=c.max_q_len, batch_invariant=c.batch_invariant,
    )  # fmt: skip


def masses_launch(x: Inputs[Any], c: Constants, card: Card) -> Launch | None:
    """A forward launch whose last allocation is each row's softmax maximum and sum, if the backward pass needs them.

    Beside a huge additive bias the float32 LSE has rounded the logarithm of the sum away.
    """
    if x.mask is None or _dtype_name(x.mask) == "bool":
        return None
    launch = _prefill(x, c, card, 1)
    return launch._replace(allocations=(*launch.allocations[:-1], Allocation((*x.q.shape[:-1], 2), "float32")))


def backward_launch(x: Inputs[Any], c: Constants, card: Card, deterministic: bool) -> Launch:
    """The first four allocations are dq, dk, dv and the rows' statistics. dk and dv may have several adjacent heads
    for each KV head, to be summed."""
    *leading, heads, width = x.q.shape
    dtype, (qk_dim, v_dim) = _dtype_name(x.q), plan.prefill_dims(width, x.v.shape[-1])
    paired = c.left == OPEN_WINDOW and c.right == 0
    key_heads = plan.backward_key_heads(
        requests=x.requests() if x.is_dense() else 1, keys=x.k.shape[-3], heads=heads, kv_heads=x.k.shape[-2],
        paired=paired, sm_count=1 if deterministic and c.batch_invariant else card.sm_count,
    )  # fmt: skip
    adds_queries = card.hopper and qk_dim <= 128 and not deterministic and x.k.shape[-3] > 0
    extras = c.softcap != 0 or x.mask is not None or x.alibi_slopes is not None
    return Launch(
        ATTENTION_BACKWARD,
        {"dtype": dtype, "qk_dim": qk_dim, "v_dim": v_dim, "extras": int(extras)},
        attrgetter("q", "k", "v", "kv_lens", "q_offsets", "page_offsets", "mask", "alibi_slopes"),
        (
            Allocation(x.q.shape, dtype),
            *(Allocation((*own.shape[:-2], key_heads, own.shape[-1]), dtype) for own in (x.k, x.v)),
            Allocation((*leading, heads, 4 if extras else 2), "float32"),
            None if x.is_dense() else Allocation((plan.PLACED_REQUEST_BYTES * (x.requests() + 1),), "uint8"),
            Allocation((heads, math.prod(leading), qk_dim), "float32") if adds_queries else None,
        ),
        (c.logit_scale(width), c.softcap, c.left, c.right, paired, card.sm_count),
    )


def _dtype_name(array: ArrayLike) -> str:
    return str(array.dtype).removeprefix("torch.")


def _shared_scalars(x: Inputs[Any], c: Constants) -> tuple[Any, ...]:
    return c.logit_scale(x.q.shape[-1]), c.softcap, c.k_scale, c.v_scale, c.left, c.right, c.batch_invariant


def _decode(x: Inputs[Any], c: Constants, card: Card, most_queries: int) -> Launch:
    tokens, heads, width = x.q.shape
    head_dim = plan.decode_dim(width, x.v.shape[3])
    assert head_dim is not None
    sizes = plan.plan_paged_launch(
        requests=x.requests(), tokens=tokens, heads=heads, kv_heads=x.k.shape[2], head_dim=head_dim,
        batch_invariant=c.batch_invariant, sm_count=card.sm_count,
    )  # fmt: skip
    return Launch(
        PAGED_ATTENTION,
        {"dtype": _dtype_name(x.q), "cache_dtype": _dtype_name(x.k), "head_dim": head_dim},
        attrgetter(*_SHARED_INPUTS),
        (Allocation(sizes.partials_shape, "float32"), Allocation(sizes.merge_tasks_shape, "int32")),
        (*_shared_scalars(x, c), most_queries, sizes.blocks, sizes.log_heads_per_step, sizes.log_team_blocks),
    )


def _prefill(x: Inputs[Any], c: Constants, card: Card, fewest_queries: int) -> Launch:
    qk_width = x.q.shape[-1] + (0 if x.q_tail is None else x.q_tail.shape[-1])
    qk_dim, v_dim = plan.prefill_dims(qk_width, x.out_shape()[-1])
    sizes = plan.plan_prefill_launch(
        requests=x.requests(), qk_dim=qk_dim, v_dim=v_dim, batch_invariant=c.batch_invariant, sm_count=card.sm_count
    )
    return Launch(
        PREFILL_ATTENTION,
        {"dtype": _dtype_name(x.q), "qk_dim": qk_dim, "v_dim": v_dim},
        attrgetter(*_SHARED_INPUTS, *_PREFILL_INPUTS),
        (Allocation((sizes.plan_bytes,), "uint8"), Allocation((sizes.partial_bytes,), "uint8"), None),
        (*_shared_scalars(x, c), c.rope_theta, c.rope_scale, fewest_queries, card.sm_count),
    )
