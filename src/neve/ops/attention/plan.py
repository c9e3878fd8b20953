"""The choice of attention kernel, variant and launch sizes, from shapes alone. Needs no framework."""

from typing import NamedTuple

from neve.ops.attention.kernels import DECODE_DIMS, PREFILL_DIMS
from neve.runtime.rules import INT32_MAX, ceil_div

ALL_QUERIES = INT32_MAX

# These agree with paged_problem.cuh.
_PIECE_ROWS = 64
_INVARIANT_SPLIT_QUERIES = 8
_INVARIANT_PIECES = 16
_PARTIAL_TAIL = 8
_TASK_WORDS = 8

# These agree with prefill_problem.cuh and prefill_plan.cuh.
_BAND_BYTES = 52
_MOST_BANDS_OF_FEW_REQUESTS = 32

# These agree with backward_problem.cuh.
PLACED_REQUEST_BYTES = 32
_BACKWARD_ROWS = 128
# What a block for each head adds to the time, in loading the keys again and in summing their gradients.
_COST_OF_A_PART = 0.1

# With more rows to a KV head, the decode kernel falls behind memory.
_DECODE_ROWS = 32
# Beside a prompt, so many decoding requests cost less in the prefill kernel than a launch of their own does.
_FEW_REQUESTS = 128


def decode_queries(
    *, requests: int, tokens: int, group: int, fp8: bool, max_q_len: int | None, batch_invariant: bool
) -> int:
    """A paged request of up to so many queries goes to the decode kernel, and a longer one to the prefill kernel."""
    if batch_invariant:
        # Only the decode kernel can split a request the same way in every batch, so it takes more.
        most = max(1, min(_INVARIANT_SPLIT_QUERIES, _PIECE_ROWS // group))
        return ALL_QUERIES if tokens <= most else most
    most = max(1, _DECODE_ROWS // group)
    if tokens <= most or (max_q_len is not None and max_q_len <= most):
        return ALL_QUERIES
    return most if fp8 or requests > _FEW_REQUESTS else 0


def decode_dim(qk_width: int, v_width: int) -> int | None:
    return next((width for width in DECODE_DIMS if width >= max(qk_width, v_width)), None)


def prefill_dims(qk_width: int, v_width: int) -> tuple[int, int]:
    return next((qk, v) for qk, v in PREFILL_DIMS if qk >= qk_width and v >= v_width)


class PagedLaunch(NamedTuple):
    blocks: int
    log_heads_per_step: int
    log_team_blocks: int
    partials_shape: tuple[int, int]
    merge_tasks_shape: tuple[int, int]


def plan_paged_launch(
    *, requests: int, tokens: int, heads: int, kv_heads: int, head_dim: int, batch_invariant: bool, sm_count: int
) -> PagedLaunch:
    """Sizes from shapes alone: the lengths stay on the device, and the page table's width says nothing of them."""
    width = head_dim + _PARTIAL_TAIL
    if batch_invariant:
        split_rows = min(tokens, requests * _INVARIANT_SPLIT_QUERIES) * heads
        return PagedLaunch(sm_count, 0, 0, (_INVARIANT_PIECES * split_rows, width), (requests * kv_heads, _TASK_WORDS))
    # Neighbouring heads are read together, by a block and by its team: 1 KB runs are 3% faster on an H100 than
    # 256-byte ones. But more heads to a block mean more partial results, which the smallest batches feel.
    log_neighbours = (kv_heads & -kv_heads).bit_length() - 1
    log_heads = min(log_neighbours, 1 if requests * kv_heads <= 16 else 2)
    log_team = min(log_neighbours - log_heads, 2, sm_count.bit_length() - 1)
    blocks = sm_count >> log_team << log_team
    partial_rows = 2 * blocks * min(tokens * heads, _PIECE_ROWS)
    return PagedLaunch(blocks, log_heads, log_team, (partial_rows, width), (blocks, _TASK_WORDS))


class PrefillLaunch(NamedTuple):
    plan_bytes: int
    partial_bytes: int


def plan_prefill_launch(
    *, requests: int, qk_dim: int, v_dim: int, batch_invariant: bool, sm_count: int
) -> PrefillLaunch:
    """Upper bounds on the structures of prefill_problem.cuh, in either tier. The kernel uses the slots that fit."""
    slot_bytes = (192 if v_dim == 64 else 128) * (4 * min(v_dim, 256) + 40) + 128
    plan_bytes = 16 + 4 * qk_dim + _BAND_BYTES * max(requests, _MOST_BANDS_OF_FEW_REQUESTS)
    return PrefillLaunch(plan_bytes, 0 if batch_invariant else 3 * sm_count * slot_bytes)


def backward_key_heads(*, requests: int, keys: int, heads: int, kv_heads: int, paired: bool, sm_count: int) -> int:
    """How many blocks share the heads of a tile of keys: the KV heads, or a multiple where that fills the card."""
    blocks = requests * kv_heads * ceil_div(keys, _BACKWARD_ROWS << paired)
    group = heads // kv_heads

    def time(parts: int) -> float:
        return ceil_div(blocks * parts, sm_count) / parts * (1 + _COST_OF_A_PART * parts / group)

    return kv_heads * min((parts for parts in range(1, min(group, sm_count) + 1) if group % parts == 0), key=time)
