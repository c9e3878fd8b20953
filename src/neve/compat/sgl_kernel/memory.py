"""`sgl_kernel.memory`"""

from torch import Tensor

import neve
from neve.compat.batches import widened


def set_kv_buffer_kernel(
    k_cache: Tensor, v_cache: Tensor, loc: Tensor, k: Tensor, v: Tensor, fallback: bool = False
) -> None:
    k_cache, v_cache = (x[:, None] if x.dim() == 2 else x for x in (k_cache, v_cache))
    k, v = k.view(len(k), *k_cache.shape[1:]), v.view(len(v), *v_cache.shape[1:])
    neve.append_kv_(k_cache[:, None], v_cache[:, None], widened(k), widened(v), loc)
