"""The peers' calls on the same inputs as neve's. None of them is a dependency."""

import functools
import importlib
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

from neve.bench.decode import DecodeInputs
from neve.bench.timing import Call

Adapter = Callable[[DecodeInputs], Call]

_WORKSPACE_BYTES = 128 << 20


def _workspace() -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def _flashinfer_planned(inputs: DecodeInputs, *, tensor_cores: bool) -> Call:
    """Its plan step is left out of the time."""
    import flashinfer

    case, counts = inputs.case, inputs.page_counts
    owned = torch.arange(inputs.page_table.shape[1], device=counts.device) < counts[:, None]
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), "NHD", use_tensor_cores=tensor_cores)
    wrapper.plan(
        torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(),
        inputs.page_table[owned],
        (inputs.kv_lens - 1) % case.page_size + 1,
        case.heads,
        case.kv_heads,
        case.head_dim,
        case.page_size,
        q_data_type=inputs.q.dtype,
        kv_data_type=inputs.pool.dtype,
        q_len_per_req=case.queries,
    )
    return lambda: wrapper.run(inputs.q, inputs.pool)


def _flashinfer_xqa(inputs: DecodeInputs) -> Call:
    import flashinfer

    case, mask = inputs.case, None
    if case.queries > 1:
        # Each query's row of the causal mask, as the bits of one 32-bit word.
        rows = (2 << torch.arange(case.queries, device="cuda")) - 1
        mask = rows.int().repeat(len(case.kv_lens), 1)[..., None].view(torch.uint16)
    return functools.partial(
        flashinfer.decode.xqa_batch_decode_with_kv_cache,
        inputs.q,
        inputs.pool,
        _workspace(),
        inputs.page_table,
        inputs.kv_lens,
        max(case.kv_lens),
        case.head_dim**-0.5,
        q_len_per_req=case.queries,
        mask=mask,
    )


_ADAPTERS: dict[str, dict[str, Adapter]] = {
    "flashinfer": {
        "flashinfer-cuda": functools.partial(_flashinfer_planned, tensor_cores=False),
        "flashinfer-tc": functools.partial(_flashinfer_planned, tensor_cores=True),
        "flashinfer-xqa": _flashinfer_xqa,
    },
}


def installed_peers() -> dict[str, str]:
    """Their versions, by package."""
    return {name: importlib.import_module(name).__version__ for name in _ADAPTERS if importlib.util.find_spec(name)}


def adapters(package: str) -> dict[str, Adapter]:
    return _ADAPTERS[package]
