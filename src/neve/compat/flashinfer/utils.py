"""`flashinfer.utils`"""

import contextlib
from typing import Any

import torch

from neve.runtime import arrays
from neve.runtime.arrays import ceil_div as ceil_div


class GPUArchitectureError(Exception):
    """Never raised: each function serves every GPU that neve does."""


def autotune(*arguments: Any, **options: Any) -> contextlib.AbstractContextManager[None]:
    """neve chooses its tiles by a fixed model."""
    return contextlib.nullcontext()


def round_up(x: int, y: int) -> int:
    return arrays.round_up(x, y)


def get_compute_capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def get_device_sm_count(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def is_sm90a_supported(device: torch.device) -> bool:
    return get_compute_capability(device)[0] == 9


def is_sm100a_supported(device: torch.device) -> bool:
    return get_compute_capability(device)[0] == 10


def is_sm110a_supported(device: torch.device) -> bool:
    return get_compute_capability(device)[0] == 11


def determine_gemm_backend(device: torch.device) -> str:
    return "sm90" if is_sm90a_supported(device) else "sm80"


def is_fa3_backend_supported(*arguments: Any, **options: Any) -> bool:
    """A wrapper takes any backend's name, for any call."""
    return True


is_fa3_prefill_head_dim_supported = is_fa3_backend_supported


def has_flashinfer_jit_cache() -> bool:
    """Whether a caller can do without building FlashInfer's modules first."""
    return True


def get_trtllm_gen_multi_ctas_kv_counter_bytes(*arguments: Any, **options: Any) -> int:
    """neve keeps no counters between calls."""
    return 0
