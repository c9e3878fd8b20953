"""Every private name of torch's that neve uses. They only save time, and without one calls take a slower route."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad


def _find(path: str) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


_is_compiling = torch.compiler.is_dynamo_compiling
_count_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_is_transformed = _find("_C._are_functorch_transforms_active")
_is_jit_tracing = _find("_C._is_tracing")
# True while a fake tensor's op runs its real implementation, where views of fake tensors pass for plain ones.
_is_faking = _find("_C._meta_in_tls_dispatch_include") or (lambda: False)
_KNOWS_DUAL_LEVEL = hasattr(forward_ad, "_current_level")
_KNOWS_WHO_WATCHES = bool(_count_dispatch_modes and _is_transformed and _is_jit_tracing and _KNOWS_DUAL_LEVEL)

is_deterministic: Callable[[], bool] = (
    _find("_C._get_deterministic_algorithms") or torch.are_deterministic_algorithms_enabled
)
increment_versions: Callable[[Any], None] = _find("_C._increment_version") or torch.autograd.graph.increment_version
current_gpu: Callable[[], int] = _find("_C._cuda_getDevice") or torch.cuda.current_device
# What Inductor's code calls, at a third of the cost of `torch.empty`. It fills nothing in deterministic mode.
empty_on_current_gpu: Callable[..., torch.Tensor] | None = _find("_C._dynamo.guards._empty_strided_cuda")


def is_eager() -> bool:
    """Whether it is certain that nothing watches or transforms the ops that torch dispatches."""
    if _is_compiling() or not _KNOWS_WHO_WATCHES or _is_faking():
        return False
    return not (_count_dispatch_modes() or _is_transformed() or _is_jit_tracing() or forward_ad._current_level >= 0)


def is_transformed() -> bool:
    """Whether this runs inside one of `torch.func`'s transforms."""
    return _is_transformed is not None and bool(_is_transformed())


def may_have_tangents() -> bool:
    return not _KNOWS_DUAL_LEVEL or forward_ad._current_level >= 0


def pin_offset(view: torch.Tensor) -> None:
    """Makes constants of the sizes that a view's offset depends on.

    Inductor hands an op a written view at offset 0 if its offset is symbolic: with `pool[layer, 0]` and
    `pool[layer, 1]` for caches, V would overwrite another layer's K, and nothing would fail.
    """
    offset = view.storage_offset()
    if not isinstance(offset, torch.SymInt):
        return
    try:
        for symbol in offset.node.expr.free_symbols:
            offset.node.shape_env.evaluate_expr(symbol)
    except AttributeError:
        int(offset)


def linear_with_gelu_tanh(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """cuBLASLt applies it to the product's sums. It is only for a GPU: on the CPU torch takes the exact GELU."""
    rows = torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True)
    return rows.view(*x.shape[:-1], len(weight))


def scaled_mm_into(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, scales: Any, bias: torch.Tensor | None) -> None:
    """The public `scaled_mm` has no `out`, and would cost a copy."""
    torch._scaled_mm(a, b, scales[0], scales[1], bias, out_dtype=out.dtype, out=out)
