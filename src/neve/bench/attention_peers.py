"""The peers' attention, on the same inputs as neve's."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from neve.bench.attention import LATENT_SCALE, Inputs, backward_call
from neve.bench.attention_cases import AttentionCase
from neve.bench.timing import Call
from neve.bench.vllm_kernels import operators
from neve.ops.attention.kernels import LATENT_DIM

_WORKSPACE_BYTES = 256 << 20


def workspace() -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def _window(case: AttentionCase) -> tuple[int, int]:
    """The keys seen before and after a query's own, where -1 is all."""
    return (-1, -1) if case.window is None else (case.window, 0)


def _flashinfer_plan(inputs: Inputs) -> tuple[object, ...]:
    """The arguments that its paged plans share. Plans are left out of the time."""
    case = inputs.case
    last_page_lens = (inputs.kv_lens - 1) % case.page_size + 1
    return *inputs.flat_pages(), last_page_lens, case.heads, case.kv_heads, case.head_dim, case.page_size


def flashinfer_decode(inputs: Inputs, *, tensor_cores: bool) -> Call:
    import flashinfer

    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(), "NHD", use_tensor_cores=tensor_cores)
    types = {"q_data_type": inputs.q.dtype, "kv_data_type": inputs.pool.dtype}
    wrapper.plan(*_flashinfer_plan(inputs), q_len_per_req=inputs.case.q_lens[0], **types)
    return lambda: wrapper.run(inputs.q, inputs.pool)


def flashinfer_prefill(inputs: Inputs) -> Call:
    import flashinfer

    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), "NHD")
    types = {"q_data_type": inputs.q.dtype, "kv_data_type": inputs.pool.dtype}
    wrapper.plan(inputs.q_offsets, *_flashinfer_plan(inputs), causal=inputs.case.causal, **types)
    return lambda: wrapper.run(inputs.q, inputs.pool)


def flashinfer_mla(inputs: Inputs) -> Call:
    import flashinfer

    case, parts, dtype = inputs.case, inputs.latent(), inputs.q.dtype
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace(), backend="fa3")
    widths, causal = [part.shape[-1] for part in parts[:2]], max(case.q_lens) > 1
    indices = inputs.q_offsets, *inputs.flat_pages(), inputs.kv_lens
    wrapper.plan(*indices, case.heads, *widths, case.page_size, causal, LATENT_SCALE, dtype, dtype)
    return lambda: wrapper.run(*parts)


def flashinfer_xqa(inputs: Inputs) -> Call:
    import flashinfer

    case, queries, mask = inputs.case, inputs.case.q_lens[0], None
    if queries > 1:
        # Each query's row of the causal mask, as the bits of one 32-bit word.
        rows = (2 << torch.arange(queries, device="cuda")) - 1
        mask = rows.int().repeat(len(case.kv_lens), 1)[..., None].view(torch.uint16)
    return functools.partial(
        flashinfer.decode.xqa_batch_decode_with_kv_cache,
        inputs.q,
        inputs.pool,
        workspace(),
        inputs.page_table,
        inputs.kv_lens,
        max(case.kv_lens),
        case.head_dim**-0.5,
        window_left=_window(case)[0],
        sinks=None if inputs.sinks is None else inputs.sinks.float(),
        q_len_per_req=queries,
        mask=mask,
    )


def fa3(inputs: Inputs) -> Call:
    """Its build for batches of one length, which is up to a fifth faster on them than vLLM's."""
    from fa3_fwd_interface import flash_attn_func

    case = inputs.case
    window = (_window(case)[0], -1)
    return functools.partial(
        flash_attn_func, *inputs.dense(), causal=case.causal, window_size=window, softcap=case.softcap
    )


def fa2_varlen(inputs: Inputs) -> Call:
    """torch's build of FlashAttention-2 has no pages, so it is given each request's keys in one piece."""
    case, (left, right) = inputs.case, _window(inputs.case)
    requests = zip(inputs.page_table, case.kv_lens, strict=True)
    k, v = torch.cat([inputs.pool[pages].transpose(0, 1).flatten(1, 2)[:, :length] for pages, length in requests], 1)
    sizes = inputs.q_offsets, inputs.kv_offsets(), max(case.q_lens), max(case.kv_lens)
    return lambda: torch.ops.aten._flash_attention_forward(
        inputs.q, k, v, *sizes, 0.0, case.causal, False, window_size_left=left, window_size_right=right
    )[0]


def sage_attention(inputs: Inputs) -> Call:
    from sageattention import sageattn

    return functools.partial(sageattn, *inputs.dense(), tensor_layout="NHD")


def fa3_of_vllm(inputs: Inputs, *, splits: int) -> Call:
    """With 0 splits it chooses. Its schedule is left out of the time, as an engine makes it once for all layers."""
    case, kernels, q, scale = inputs.case, operators("_vllm_fa3_C"), inputs.q, inputs.case.head_dim**-0.5
    q_latent = k_offsets = schedule = None
    if case.kind in ("dense", "ragged"):
        k, v = (x.flatten(0, 1) for x in inputs.dense()[1:])
        k_offsets = inputs.kv_offsets()
    elif case.is_latent:
        (q_latent, q), (v, k), scale = q.split(LATENT_DIM, -1), inputs.pool[:, 0].split(LATENT_DIM, -1), LATENT_SCALE
    else:
        q, (k, v) = q.to(inputs.pool.dtype), inputs.pool.unbind(1)  # It takes an FP8 cache only with FP8 queries.
    kv_lens, page_table = (inputs.kv_lens, inputs.page_table) if k_offsets is None else (None, None)
    longest, mask = (max(case.q_lens), max(case.kv_lens)), (case.causal, *_window(case))
    if page_table is not None:
        schedule = kernels.get_scheduler_metadata(
            len(case.kv_lens), *longest, case.heads, case.kv_heads, q.shape[-1], v.shape[-1], q.dtype, kv_lens,
            inputs.q_offsets, None, None, None, None, case.page_size, 0, *mask, case.softcap > 0, splits, None, 0,
        )  # fmt: skip
    ones = torch.ones((), device=q.device).expand(len(case.kv_lens), case.kv_heads) if case.fp8 else None
    out = inputs.q.new_empty(len(q), case.heads, case.value_dim)
    return lambda: kernels.fwd(
        q, k, v, None, None, q_latent, out, inputs.q_offsets, k_offsets, None, None, kv_lens, *longest, page_table,
        None, None, None, None, None, ones, ones, ones, scale, *mask, case.softcap, True, schedule, splits, None, 0,
        inputs.sinks, 1, 0, None,
    )[0]  # fmt: skip


def fa4(inputs: Inputs) -> Call:
    from flash_attn import cute

    case = inputs.case
    window = (None, None) if case.window is None else _window(case)
    options: dict[str, Any] = {"causal": case.causal, "window_size": window, "softcap": case.softcap}
    if case.kind == "paged":
        return lambda: cute.flash_attn_varlen_func(
            inputs.q, *inputs.pool.unbind(1), cu_seqlens_q=inputs.q_offsets, seqused_k=inputs.kv_lens,
            max_seqlen_q=max(case.q_lens), max_seqlen_k=max(case.kv_lens), page_table=inputs.page_table,
            learnable_sink=inputs.sinks, **options,
        )[0]  # fmt: skip

    def attend(*operands: Tensor) -> Any:
        return cute.flash_attn_func(*operands, **options)[0]

    return backward_call(inputs, attend) if case.kind == "backward" else functools.partial(attend, *inputs.dense())


def flashmla(inputs: Inputs) -> Call:
    """Its first call makes a schedule, which is left out of the time."""
    q, cache = inputs.q.unflatten(0, (len(inputs.kv_lens), -1)), inputs.pool[:, 0]
    attend = functools.partial(
        operators("_flashmla_C").dense_decode_fwd, q, cache, LATENT_DIM, inputs.kv_lens, inputs.page_table,
        LATENT_SCALE, q.shape[1] > 1,
    )  # fmt: skip
    schedule = attend(None, None, None)[2:]
    return lambda: attend(*schedule, None)[0]


def flashmla_fp8(inputs: Inputs) -> Call:
    kernels, q = operators("_flashmla_extension_C"), inputs.queries().unflatten(0, (len(inputs.kv_lens), -1))
    schedule = kernels.get_mla_decoding_metadata_dense_fp8(inputs.kv_lens, q.shape[1] * q.shape[2], 1)
    one = torch.ones(1, device=q.device)
    return lambda: kernels.fwd_kvcache_mla_fp8(
        q, inputs.pool[:, 0], LATENT_DIM, inputs.kv_lens, inputs.page_table, LATENT_SCALE, q.shape[1] > 1, *schedule,
        one, one,
    )[0]  # fmt: skip


def flashmla_sparse(inputs: Inputs) -> Call:
    """It takes slots of the cache, and finding them is left out of the time."""
    assert inputs.indices is not None
    kernels, page_size = operators("_flashmla_C"), inputs.case.page_size
    pages = inputs.page_table.expand(len(inputs.q), -1).gather(1, inputs.indices.long() // page_size)
    indices = (pages * page_size + inputs.indices % page_size)[:, None]
    if not inputs.case.fp8:
        keys = inputs.pool.flatten(0, 2)
        prefill = functools.partial(kernels.sparse_prefill_fwd, inputs.q, keys, indices, LATENT_SCALE, LATENT_DIM)
        return lambda: prefill(None, None, None)[0]
    cache = inputs.packed()[:, :, None]

    def attend(*schedule: Tensor | None) -> Any:
        return kernels.sparse_decode_fwd(
            inputs.q[:, None], cache, indices, None, None, *schedule, None, None, None, LATENT_DIM, LATENT_SCALE
        )

    schedule = attend(None, None)[2:]
    return lambda: attend(*schedule)[0]


def torch_attention(inputs: Inputs, *, backend: SDPBackend) -> Call:
    def attend(*operands: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in operands)
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=inputs.case.causal, enable_gqa=True
            )
        return out.transpose(1, 2)

    return (
        backward_call(inputs, attend) if inputs.case.kind == "backward" else functools.partial(attend, *inputs.dense())
    )
