"""The peers' attention, on the same inputs as neve's."""

import functools

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from neve.bench.attention import LATENT_SCALE, Inputs, backward_call
from neve.bench.timing import Call

_WORKSPACE_BYTES = 256 << 20


def workspace() -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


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
        q_len_per_req=queries,
        mask=mask,
    )


def fa3(inputs: Inputs) -> Call:
    from fa3_fwd_interface import flash_attn_func

    case = inputs.case
    window = (-1 if case.window is None else case.window, -1)
    return functools.partial(
        flash_attn_func, *inputs.dense(), causal=case.causal, window_size=window, softcap=case.softcap
    )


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
