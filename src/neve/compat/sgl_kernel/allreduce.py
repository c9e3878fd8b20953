"""All-reduce over buffers that the engine has allocated and mapped itself.

Inputs are pushed to the peers, never read by them, so there is nothing to register, in a graph or outside one.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from neve.build.errors import UnsupportedError
from neve.build.own import SERVED_FLOATS
from neve.ops.comm import messages, peer_memory
from neve.ops.comm.window import Window
from neve.runtime import tensors
from neve.runtime.checks import check_dtype, check_served_dtype, check_shape
from neve.runtime.overlap import Aliasing

# The interface has no timeout, and engines' ranks may be a compilation apart.
_TIMEOUT = 600.0
_HANDLES = itertools.count(1)
_WINDOWS: dict[int, Window] = {}


def meta_size() -> int:
    """Engines add their largest message to this, and a window holds two."""
    return messages.window_bytes(4 << 20)


def init_custom_ar(ipc_tensors: Sequence[int], rank_data: Tensor, rank: int, full_nvlink: bool) -> int:
    if not 2 <= len(ipc_tensors) <= messages.MOST_RANKS or not 0 <= rank < len(ipc_tensors):
        raise ValueError(
            f"there must be 2 to {messages.MOST_RANKS} buffers, not {len(ipc_tensors)}, and one for rank {rank}"
        )
    size = peer_memory.bytes_from(ipc_tensors[rank])
    if (max_bytes := messages.carried_bytes(size)) <= 0:
        raise UnsupportedError(f"the buffers hold {size} bytes, and need more than {messages.window_bytes(1024)}")
    _WINDOWS[handle := next(_HANDLES)] = Window(ipc_tensors, rank, max_bytes, _TIMEOUT)
    return handle


def init_custom_reduce(
    rank_id: int, num_devices: int, rank_data: Tensor, buffers: Sequence[int], tmp_buffers: Sequence[int],
    barrier_in: Sequence[int], barrier_out: Sequence[int],
) -> int:  # fmt: skip
    if num_devices != len(buffers):
        raise ValueError(f"there are {num_devices} devices, but {len(buffers)} buffers")
    return init_custom_ar(buffers, rank_data, rank_id, True)


def all_reduce(fa: int, inp: Tensor, out: Tensor, reg_buffer: int = 0, reg_buffer_sz_bytes: int = 0) -> None:
    window, x, result = _find(fa), tensors.describe("inp", inp), tensors.describe("out", out)
    tensors.check_same_device({"inp": inp, "out": out})
    check_served_dtype(x, SERVED_FLOATS)
    check_dtype(result, [x.dtype])
    check_shape(result, x.shape, "that of inp")
    if x.needs_gradient or result.needs_gradient:
        raise UnsupportedError("inp or out requires a gradient, which neve cannot give: use torch.no_grad()")
    if inp.device != window.device:
        raise ValueError(f"inp is on {inp.device}, but the buffers are on {window.device}")
    window.raise_failure()
    if Aliasing([x], [result], in_place=(x, result)).find_inputs_to_copy(out.data_ptr(), inp.data_ptr()):
        inp = inp.clone()
    increment_version(out)
    if inp.numel() == 0 or window.all_reduce(inp, out):
        return
    # There is no process group to fall back on.
    summed = inp.reshape(-1).clone()
    for part in summed.split(window.max_bytes // inp.itemsize):
        window.all_reduce(part, part)
    out.copy_(summed.view(out.shape))


def dispose(fa: int) -> None:
    window = _find(fa)
    del _WINDOWS[fa]
    window.retire()
    window.raise_failure()


def register_buffer(fa: int, fake_ipc_ptrs: Sequence[int]) -> None:
    _find(fa)


def get_graph_buffer_ipc_meta(fa: int) -> tuple[list[int], list[int]]:
    _find(fa)
    return [], []


def register_graph_buffers(fa: int, handles: Any, offsets: Any) -> None:
    _find(fa)


custom_reduce, custom_dispose = all_reduce, dispose


def _find(handle: int) -> Window:
    if handle not in _WINDOWS:
        raise ValueError(f"{handle} is not a handle from init_custom_ar, or has been disposed of")
    return _WINDOWS[handle]
