"""The way from an attention operator's public arguments to its op: checks, constants and outputs."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor

from neve.ops.attention import launch, reference, rules
from neve.ops.attention.call import FIELDS, Constants, Inputs, settle_constants
from neve.ops.attention.gradients import attend_differentiably
from neve.ops.attention.options import Window
from neve.runtime import tensors
from neve.runtime.library import define_op
from neve.runtime.rules import Arrays
from neve.runtime.shortcuts import Shortcuts

Result = Tensor | tuple[Tensor, Tensor]


class Options(TypedDict, total=False):
    """What dense, ragged and paged attention all take, beside `return_lse`."""

    causal: bool
    scale: float | None
    window: Window | None
    softcap: float | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    batch_invariant: bool
    out: Tensor | None


_WITH_ROWS = frozenset(("q", "k", "v", "q_tail", "k_tail", "mask", "k_block_scales", "v_block_scales", "out"))
_OUTPUTS = len(Inputs._fields)
_SCHEMA = (
    f"(Tensor q, Tensor k, Tensor v, {', '.join(f'Tensor? {name}' for name in Inputs._fields[3:])}, Tensor(a!) out, "
    "Tensor(b!)? lse, float? scale, float softcap, SymInt left, SymInt right, bool batch_invariant, float k_scale, "
    "float v_scale, float rope_theta, float rope_scale, SymInt? max_q_len) -> ()"
)


def _unpacking(attend: Callable[..., None]) -> Callable[..., None]:
    def unpack(*arguments: Any) -> None:
        out, lse, *constants = arguments[_OUTPUTS:]
        attend(Inputs(*arguments[:_OUTPUTS]).with_all_axes(), Constants(*constants), out, lse)

    return unpack


def _needs_no_copy(x: Inputs[Tensor], out: Tensor) -> bool:
    return out.numel() > 0 and all(own is None or tensors.is_aligned(own) for own in (x.q, x.k, x.v, x.q_tail, out))


def _start_on_vectors(*given: Tensor | None) -> bool:
    """What a signature does not say. Any other call goes the long way, to be copied or refused."""
    addresses = 0
    for tensor in given:
        addresses |= 0 if tensor is None else tensor.data_ptr()
    return addresses % 16 == 0


class Operator:
    def __init__(self, name: str, check: Callable[[Arrays, bool], None], *, differentiable: bool = False) -> None:
        self._check = check
        self._with_gradients = rules.DIFFERENTIABLE if differentiable else ()
        self._shortcuts: Shortcuts[launch.Prepared] = Shortcuts()
        self._op = define_op(name + _SCHEMA, cpu=_unpacking(reference.attend), cuda=_unpacking(launch.attend))

    def run(
        self, required: Mapping[str, Any], optional: Mapping[str, Any], *, sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None, return_lse: bool = False, deterministic: bool = False,
        out: Tensor | None = None, **options: Any,
    ) -> Result:  # fmt: skip
        """`required` and `optional` hold the operator's own tensors, under their public names. `options` are those of
        `settle_constants`, where a KV scale may be a tensor."""
        optional = {**optional, "sinks": sinks, "alibi_slopes": alibi_slopes, "out": out}
        for name in ("k_scale", "v_scale"):
            if isinstance(options.get(name), Tensor):
                optional[name] = options.pop(name)
        named = {**required, **optional}
        fields = {FIELDS.get(name, name): tensor for name, tensor in named.items() if tensor is not None}
        x: Inputs[Any] = Inputs(*map({"v": fields.get("k"), **fields}.get, Inputs._fields))
        signature, prepared = self._shortcuts.find(named.values(), (*named, *options.items()))
        if prepared and _start_on_vectors(x.q, x.k, x.v, x.q_tail, x.k_tail, out):
            lse: Tensor | None
            if prepared.needs_gradients:
                out, lse = attend_differentiably(x, prepared.constants, bool(deterministic), prepared)
            else:
                out, lse = prepared.attend(x.with_all_axes(), out, return_lse)
            return (out, lse) if return_lse and lse is not None else out

        arrays = tensors.describe(required, optional, self._with_gradients)
        named, kernel = {name: named[name] for name in arrays}, tensors.needs_kernel(x.q)
        self._check(arrays, kernel)
        tensors.check_rows(**{name: own for name, own in named.items() if FIELDS.get(name, name) in _WITH_ROWS})
        tensors.check_writable(out=out)
        if kernel:
            tensors.check_aligned(**{name: tensor for name, tensor in named.items() if name.endswith("_cache")})
        constants = settle_constants(x.q.shape[-1], **options)

        if needs_gradients := torch.is_grad_enabled() and any(tensor.requires_grad for tensor in named.values()):
            rules.check_gradients(arrays, kernel)
            out, lse = attend_differentiably(x, constants, bool(deterministic))
        else:
            out = x.q.new_empty(x.out_shape()) if out is None else out
            lse = x.q.new_empty(x.q.shape[:-1], dtype=torch.float32) if return_lse else None
            self._op(*x, out, lse, *constants)
        if self._shortcuts.admits(signature, x.q, named.values()) and _needs_no_copy(x, out):
            prepared = launch.Prepared(x.with_all_axes(), constants, needs_gradients)
            self._shortcuts.keep(signature, out.get_device(), prepared)
        return (out, lse) if return_lse and lse is not None else out
