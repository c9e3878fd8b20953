"""Dense and ragged attention as a functional op, which torch differentiates."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from neve.build.errors import UnsupportedError
from neve.ops.attention import launch, reference
from neve.ops.attention.call import Constants, Inputs
from neve.runtime import shortcuts
from neve.runtime.library import define_functional_op

# The ops take only the first fields of the inputs and of the constants.
_TENSORS, _CONSTANTS = Inputs._fields.index("page_table"), Constants._fields.index("k_scale")
_ARGUMENTS = (
    f"Tensor q, Tensor k, Tensor v, {', '.join(f'Tensor? {name}' for name in Inputs._fields[3:_TENSORS])}, "
    "float? scale, float softcap, SymInt left, SymInt right, bool batch_invariant, bool deterministic"
)


def attend_differentiably(
    x: Inputs[Tensor], c: Constants, deterministic: bool, prepared: launch.Prepared | None = None
) -> tuple[Tensor, Tensor]:
    if prepared:
        out, lse = _Eager.apply(*x[:_TENSORS], *c[:_CONSTANTS], deterministic, prepared)  # type: ignore[no-untyped-call]
        return out, lse
    others = [name for name in Inputs._fields[_TENSORS:] if getattr(x, name) is not None]
    if others or c.k_scale != 1 or c.v_scale != 1 or c.rope_theta:
        raise UnsupportedError("attention has no gradient under a KV scale, a packed mask or its own RoPE")
    out, lse = _FORWARD(*x[:_TENSORS], *c[:_CONSTANTS], deterministic)
    return out, lse


def _unpack(arguments: tuple[Any, ...]) -> tuple[Inputs[Tensor], Constants]:
    return Inputs(*arguments[:_TENSORS]).with_all_axes(), Constants(*arguments[_TENSORS : _TENSORS + _CONSTANTS])


def _allocate_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:-1], v.shape[-1])), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _attend(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = _allocate_results(*arguments)
    (launch.attend if out.is_cuda else reference.attend)(*_unpack(arguments), out, lse)
    return out, lse


def _zero_gradients(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *_: Any) -> launch.Gradients:
    d_sinks = q.new_zeros(0) if sinks is None else sinks.new_zeros(sinks.shape)
    return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape), d_sinks


def _differentiate(*arguments: Any) -> launch.Gradients:
    deterministic, out, lse, d_out, d_lse = arguments[-5:]
    if out.numel() == 0:
        return _zero_gradients(*arguments)
    if not out.is_cuda:
        return reference.differentiate(*_unpack(arguments), d_out, d_lse)
    # Read as it runs, so that a compiled graph follows it too.
    deterministic |= torch.are_deterministic_algorithms_enabled()
    return launch.differentiate(*_unpack(arguments), out, lse, d_out, d_lse, deterministic)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS], *output)
    ctx.constants = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)


def _backward(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, directly: bool = False
) -> tuple[Tensor | None, ...]:
    *tensors, out, lse = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    gradients = (_differentiate if directly else _BACKWARD)(*tensors, *ctx.constants, out, lse, d_out, d_lse)
    return tuple(gradients[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad))


class _Eager(torch.autograd.Function):
    """The two ops without the dispatcher, which takes longer than a short sequence's kernels."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        results = arguments[-1].attend(Inputs(*arguments[:_TENSORS]).with_all_axes(), None, True)
        _save(ctx, arguments[:-1], results)
        return results

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        directly = shortcuts.is_eager() and not torch.is_grad_enabled() and shortcuts.are_plain(given)
        return _backward(ctx, given[0], given[1], directly)


def _refuse_second_order(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise UnsupportedError("attention's gradients cannot be differentiated again")


_FORWARD = define_functional_op(
    f"differentiable_attention({_ARGUMENTS}) -> (Tensor, Tensor)",
    run=_attend, fake=_allocate_results, backward=_backward, save=_save,
)  # fmt: skip
_BACKWARD = define_functional_op(
    f"attention_backward({_ARGUMENTS}, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    run=_differentiate, fake=_zero_gradients, backward=_refuse_second_order,
)  # fmt: skip
