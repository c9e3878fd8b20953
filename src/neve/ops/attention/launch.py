"""Sends an attention call to the kernels that serve it."""

import torch

from neve.ops.attention import plan
from neve.ops.attention.call import Call
from neve.ops.attention.kernels import PAGED_ATTENTION, PREFILL_ATTENTION
from neve.runtime import tensors
from neve.runtime.launch import find_launch


def launch(given: Call) -> None:
    if given.out.numel() == 0:
        return
    call = given._replace(q=tensors.aligned(given.q), out=tensors.aligned(given.out))
    if call.page_table is None:
        call = call._replace(k=tensors.aligned(call.k), v=tensors.aligned(call.v))
    elif call.q_tail is not None:
        call = call._replace(q_tail=tensors.aligned(call.q_tail))

    decoded = _decode_queries(call)
    if decoded > 0:
        _decode(call, decoded)
    if decoded < plan.ALL_QUERIES:
        _prefill(call, decoded + 1)
    if call.out is not given.out:
        given.out.copy_(call.out)


def _requests(call: Call) -> int:
    return call.q.shape[0] if call.q_offsets is None else call.q_offsets.shape[0] - 1


def _decode_queries(call: Call) -> int:
    prefill_only = call.alibi_slopes, call.mask_offsets, call.k_block_scales, call.k_tail
    if call.page_table is None or call.rope_theta or any(tensor is not None for tensor in prefill_only):
        return 0
    if plan.decode_dim(call.q.shape[2], call.out.shape[2]) is None:
        return 0
    if call.q_offsets is None:
        return plan.ALL_QUERIES
    tokens, heads, _ = call.q.shape
    return plan.decode_queries(
        requests=_requests(call),
        tokens=tokens,
        group=heads // call.k.shape[2],
        fp8=call.k.element_size() == 1,
        max_q_len=call.max_q_len,
        batch_invariant=call.batch_invariant,
    )


def _decode(call: Call, most_queries: int) -> None:
    q = call.q
    tokens, heads, width = q.shape
    head_dim = plan.decode_dim(width, call.out.shape[2])
    assert head_dim is not None
    function, sm_count = find_launch(
        PAGED_ATTENTION,
        q.get_device(),
        dtype=tensors.dtype_name(q),
        cache_dtype=tensors.dtype_name(call.k),
        head_dim=head_dim,
    )
    sizes = plan.plan_paged_launch(
        requests=_requests(call),
        tokens=tokens,
        heads=heads,
        kv_heads=call.k.shape[2],
        head_dim=head_dim,
        batch_invariant=call.batch_invariant,
        sm_count=sm_count,
    )
    partials = q.new_empty(sizes.partials_shape, dtype=torch.float32)
    merge_tasks = q.new_empty(sizes.merge_tasks_shape, dtype=torch.int32)
    function(
        q, call.k, call.v, call.page_table, call.kv_lens, call.q_offsets, call.page_offsets, call.sinks,
        call.k_scales, call.v_scales, call.mask, call.out, call.lse, partials, merge_tasks,
        call.logit_scale(), call.softcap, call.k_scale, call.v_scale, call.left, call.right, call.batch_invariant,
        most_queries, sizes.blocks, sizes.log_heads_per_step, sizes.log_team_blocks,
    )  # fmt: skip


def _prefill(call: Call, fewest_queries: int) -> None:
    q = call.q
    qk_width = q.shape[-1] + (0 if call.q_tail is None else call.q_tail.shape[-1])
    qk_dim, v_dim = plan.prefill_dims(qk_width, call.out.shape[-1])
    function, sm_count = find_launch(
        PREFILL_ATTENTION, q.get_device(), dtype=tensors.dtype_name(q), qk_dim=qk_dim, v_dim=v_dim
    )
    sizes = plan.plan_prefill_launch(
        requests=_requests(call), qk_dim=qk_dim, v_dim=v_dim, batch_invariant=call.batch_invariant, sm_count=sm_count
    )
    function(
        q, call.k, call.v, call.page_table, call.kv_lens, call.q_offsets, call.page_offsets, call.sinks,
        call.k_scales, call.v_scales, call.dense_mask() if q.dim() == 4 else call.mask, call.mask_offsets,
        call.alibi_slopes, call.q_tail, call.k_tail, call.k_block_scales, call.v_block_scales, call.out, call.lse,
        q.new_empty(sizes.plan_bytes, dtype=torch.uint8), q.new_empty(sizes.partial_bytes, dtype=torch.uint8),
        call.logit_scale(), call.softcap, call.k_scale, call.v_scale, call.left, call.right, call.batch_invariant,
        call.rope_theta, call.rope_scale, fewest_queries, sm_count,
    )  # fmt: skip
