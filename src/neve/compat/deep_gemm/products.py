"""DeepGEMM's products. An FP8 operand is a pair of codes and float32 scales."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import neve
from neve.compat.batches import even_offsets
from neve.compat.deep_gemm.utils.layout import ALIGNMENT
from neve.compat.operands import scaled
from neve.compat.refusals import screen
from neve.runtime.arrays import ceil_div

Operand = Tensor | Sequence[Tensor]

_compile_mode = 0


def get_compile_mode() -> int:
    return _compile_mode


def set_compile_mode(mode: int) -> None:
    """In mode 1 products return at once. Engines then call them at every size, for which neve needs no kernel."""
    global _compile_mode
    _compile_mode = mode


def fp8_gemm_nt(a: Operand, b: Operand, d: Tensor, c: Tensor | None = None, *arguments: Any, **options: Any) -> None:
    if _compile_mode:
        return
    x, w = _operands(a, b, *arguments, **options)
    if c is None:
        neve.linear(x, w, out=d)
    else:
        torch.add(neve.linear(x, w, out_dtype=torch.float32), c, out=d)


def m_grouped_fp8_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    m_indices: Tensor | None = None,
    *arguments: Any,
    grouped_layout: Tensor | None = None,
    **options: Any,
) -> None:
    """`grouped_layout` is the later name of `m_indices`."""
    if _compile_mode:
        return
    if (m_indices := grouped_layout if m_indices is None else m_indices) is None:
        raise TypeError("a grouped product needs grouped_layout")
    if m_indices.shape != d.shape[:1]:
        raise ValueError(f"m_indices must have a group for each of the {len(d)} rows, not {list(m_indices.shape)}")
    offsets = even_offsets(ceil_div(len(d), ALIGNMENT), ALIGNMENT, d.device)
    neve.grouped_linear(*_operands(a, b, *arguments, **options), offsets, weight_ids=m_indices[::ALIGNMENT], out=d)


def m_grouped_fp8_gemm_nt_masked(
    a: Operand, b: Operand, d: Tensor, masked_m: Tensor, expected_m: int, *arguments: Any, **options: Any
) -> None:
    if _compile_mode:
        return
    groups, rows, features = d.shape
    a = a.flatten(0, 1) if isinstance(a, Tensor) else [part.flatten(0, 1) for part in a]
    x, w = _operands(a, b, *arguments, **options)
    neve.grouped_linear(x, w, even_offsets(groups, rows, d.device), lens=masked_m, out=d.view(-1, features))


def _operands(
    a: Operand, b: Operand, recipe: Any = None, recipe_a: Any = None, recipe_b: Any = None, **others: Any
) -> tuple[Any, Any]:
    """A recipe is the rows of a, the rows of b and the columns that a scale covers; or one side's rows and columns."""
    screen(others, unused=("compiled_dims", "disable_ue8m0_cast", "ensure_zero_padding"), switches=("use_psum_layout",))
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return a, b
    tall_a, tall_b, deep = recipe or (1, 128, 128)
    block_a, block_b = recipe_a or (tall_a, deep), recipe_b or (tall_b, deep)
    return scaled("a", a[0], a[1], (block_a[0], block_a[1])), scaled("b", b[0], b[1], (block_b[0], block_b[1]))


def gemm_fp8_fp8_bf16_nt(lhs: Operand, rhs: Operand, out: Tensor) -> None:
    fp8_gemm_nt(lhs, rhs, out)


def m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(lhs: Operand, rhs: Operand, out: Tensor, m_indices: Tensor) -> None:
    m_grouped_fp8_gemm_nt_contiguous(lhs, rhs, out, m_indices)


def m_grouped_gemm_fp8_fp8_bf16_nt_masked(
    lhs: Operand, rhs: Operand, out: Tensor, masked_m: Tensor, expected_m: int
) -> None:
    m_grouped_fp8_gemm_nt_masked(lhs, rhs, out, masked_m, expected_m)


bf16_gemm_nt = fp8_gemm_nt
m_grouped_bf16_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_bf16_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked


def get_num_sms() -> int:
    return int(torch.cuda.get_device_properties().multi_processor_count)


def set_num_sms(num_sms: int) -> None:
    """neve uses them all."""
