"""`sgl_kernel.memory`"""

from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.batches import widened


def set_kv_buffer_kernel(
    k_cache: Tensor, v_cache: Tensor, loc: Tensor, k: Tensor, v: Tensor, fallback: bool = False
) -> None:
    k_cache, v_cache = (x[:, None] if x.dim() == 2 else x for x in (k_cache, v_cache))
    k, v = k.view(len(k), *k_cache.shape[1:]), v.view(len(v), *v_cache.shape[1:])
    neve.append_kv_(k_cache[:, None], v_cache[:, None], widened(k), widened(v), loc)


def weak_ref_tensor(tensor: Any) -> Any:
    """A tensor on the same memory, which does not keep that alive. Anything else is returned as it is."""
    if not isinstance(tensor, Tensor):
        return tensor
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
