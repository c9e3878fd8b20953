"""Finds out how a model's `apply_rotary_pos_emb` turns its heads, by trying it on the model's own tables."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import neve
from neve.nn.serving import are_for_inference

FUNCTION = "apply_rotary_pos_emb"
_TOKENS = 6


@dataclass(frozen=True)
class Rope:
    head_dim: int
    table_width: int
    pairs: int
    column_step: int
    """Most tables hold each pair's angle twice: in two halves, or with a step of 2 side by side."""
    interleaved: bool

    def tables(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """As neve takes them, with a column for each pair."""
        if self.column_step == 1:
            return cos[..., : self.pairs], sin[..., : self.pairs]
        return cos[..., :: self.column_step].contiguous(), sin[..., :: self.column_step].contiguous()

    def __call__(self, *tensors: Any, **options: Any) -> Any:
        """Stands for the model's function, which takes q and k as `[batch, heads, tokens, head dim]`."""
        if options or len(tensors) != 4 or any(x is None for x in tensors) or not are_for_inference(*tensors):
            return NotImplemented
        q, k, cos, sin = tensors
        if not (q.dim() == k.dim() == 4 and q.shape[::2] == k.shape[::2] and q.shape[3] == k.shape[3] == self.head_dim):
            return NotImplemented
        shapes = (len(q), q.shape[2], self.table_width), (1, q.shape[2], self.table_width)
        if cos.shape not in shapes or sin.shape != cos.shape:
            return NotImplemented
        # A hook may have kept the projections' results, so they are not turned in place.
        q, k = (x.transpose(1, 2).clone(memory_format=torch.contiguous_format) for x in (q, k))
        cos, sin = self.tables(cos.contiguous().expand(shapes[0]), sin.contiguous().expand(shapes[0]))
        neve.rope_(q, k, cos, sin, interleaved=self.interleaved)
        return q.transpose(1, 2), k.transpose(1, 2)


@torch.no_grad()
def recognize_rope(function: Any, attention: Any, rotary: Any) -> Rope | None:
    """`rotary` is the layer that makes the tables which `attention` gives to `function`."""
    cos, sin = _sample_tables(rotary, getattr(attention, "layer_type", None))
    if cos is None or sin is None:
        return None
    width, generator = cos.shape[-1], torch.Generator().manual_seed(0)
    for head_dim in (getattr(attention, "head_dim", width), width):
        with contextlib.suppress(AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            q, k = torch.randn(2, 1, 3, _TOKENS, head_dim, device="cpu", dtype=torch.float32, generator=generator)
            theirs = torch.stack(function(q.clone(), k.clone(), cos, sin))
            for rope in _candidates(head_dim, width):
                if torch.allclose(torch.stack(rope(q, k, cos, sin)), theirs, rtol=0, atol=1e-5):
                    return rope
    return None


def _candidates(head_dim: int, width: int) -> Iterator[Rope]:
    for (pairs, step), interleaved in itertools.product(((width // 2, 1), (width, 1), (width // 2, 2)), (False, True)):
        if 0 < 2 * pairs <= head_dim:
            yield Rope(head_dim, width, pairs, step, interleaved)


def _sample_tables(rotary: Any, layer_type: str | None) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Positions with three axes come first, as only they show how a model for images lays its axes out."""
    x = torch.zeros(1, _TOKENS, 1, device="cpu", dtype=torch.float32)
    positions = torch.arange(3 * _TOKENS, device="cpu").view(3, 1, _TOKENS) * 97 + 1
    kind = {"layer_type": layer_type} if "layer_type" in inspect.signature(rotary.forward).parameters else {}
    for position_ids in (positions, positions[0]):
        with contextlib.suppress(AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
            # Some of these layers change their frequencies as they run. The model's configuration need not be copied.
            config = getattr(rotary, "config", None)
            cos, sin = copy.deepcopy(rotary, {id(config): config}).cpu().forward(x, position_ids, **kind)
            if cos.shape[:-1] == (1, _TOKENS):
                return cos.float(), sin.float()
    return None, None
