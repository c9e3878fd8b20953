"""A sample call of every operator that only the adapters and the fused blocks use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from neve.check.samples.draws import Tensors, integers, randn
from neve.check.samples.sample import Sample
from neve.ops.extras.awq_dequantize import awq_dequantize
from neve.ops.extras.eagle_links import Tree
from neve.ops.extras.eagle_tree import build_tree_
from neve.ops.extras.eagle_verify import verify_greedy_
from neve.ops.extras.fp6 import pack_fp6
from neve.ops.extras.gate_heads import gate_heads
from neve.ops.extras.gated_sum import gated_sum
from neve.ops.extras.mask_logits import mask_logits
from neve.ops.extras.moe_align import moe_align_
from neve.ops.extras.packbits import packbits


def _awq(tokens: int) -> Tensors:
    words = {"qweight": integers(0, 2**31, 4 * tokens, 8), "qzeros": integers(0, 2**31, tokens, 8)}
    return {"scales": randn(tokens, 64), **words}


def _gated_sum(tokens: int) -> Tensors:
    return {"x": randn(tokens, 640), "residual": randn(tokens, 640), "gate": torch.randn(tokens, 640)}


def _mask_logits(tokens: int) -> Tensors:
    return {"logits": randn(tokens, 704), "temperature": torch.ones(tokens)}


def _moe_align(tokens: int) -> Tensors:
    room = 3 * tokens + 12 * 7
    buffers = {"order": integers(0, 1, room), "run_ids": integers(0, 1, room), "total": integers(0, 1, 1)}
    return {"ids": integers(0, 12, tokens, 3), **buffers}


def _eagle_tree(tokens: int) -> Tensors:
    """Each request has a root with three children."""
    return {
        "parent_list": torch.zeros(tokens, 1, dtype=torch.int64),
        "selected": torch.arange(3).repeat(tokens, 1),
        "seq_lens": torch.full([tokens], 6),
        "mask": torch.ones(tokens * 4 * 10, dtype=torch.bool),
        "positions": torch.zeros(tokens * 4, dtype=torch.int64),
        **{name: torch.full([tokens, 4], 9) for name in Tree._fields},
    }


def _eagle_verify(tokens: int) -> Tensors:
    """Each request has a chain of four nodes."""
    return {
        "candidates": integers(0, 2, tokens, 4),
        "target_tokens": integers(0, 2, tokens, 4),
        "flat_ids": torch.arange(tokens * 4).view(tokens, 4),
        "first_child": torch.tensor([1, 2, 3, -1]).repeat(tokens, 1),
        "next_sibling": torch.full([tokens, 4], -1),
        "predicts": integers(-1, 0, tokens * 4),
        "path": integers(-1, 0, tokens, 4),
        "num_accepted": integers(-1, 0, tokens),
    }


def _with_tree(operator: Callable[..., None]) -> Callable[..., None]:
    def call(flat_ids: Tensor, first_child: Tensor, next_sibling: Tensor, **arguments: Any) -> None:
        operator(tree=Tree(flat_ids, first_child, next_sibling), **arguments)

    return call


SAMPLES = [
    Sample("awq_dequantize", _awq, call=awq_dequantize),
    Sample("gate_heads", lambda tokens: {"x": randn(tokens, 640), "gate_logits": randn(tokens, 5)}, call=gate_heads),
    Sample("gated_sum", _gated_sum, call=gated_sum),
    Sample("mask_logits", _mask_logits, constants={"top_k": 9}, call=mask_logits),
    Sample("pack_fp6", lambda tokens: {"x": integers(0, 256, tokens, 64).byte()}, call=pack_fp6),
    Sample("packbits", lambda tokens: {"x": randn(9 * tokens) > 0}, call=packbits),
    Sample(
        "moe_align_", _moe_align, ("order", "run_ids", "total"), {"groups": 12, "align": 8, "lowest_id": 0},
        call=moe_align_,
    ),
    Sample(
        "build_tree_", _eagle_tree, ("mask", "positions", *Tree._fields), {"top_k": 3}, call=_with_tree(build_tree_)
    ),
    Sample("verify_greedy_", _eagle_verify, ("predicts", "path", "num_accepted"), call=_with_tree(verify_greedy_)),
]  # fmt: skip
