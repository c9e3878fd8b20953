"""Connects dense and ragged attention to autograd."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, NoReturn

import torch
from torch import Tensor

from neve.build.errors import UnsupportedError
from neve.ops.attention import reference
from neve.ops.attention.backward.steps import Forward, Gradients, launch_backward
from neve.ops.attention.call import DIFFERENTIABLE, Attention, Inputs, Options, settle_constants
from neve.ops.attention.views import for_kernels
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import Outputs
from neve.runtime.library import define_functional_op
from neve.runtime.operator import OPERATORS, Operator, Results
from neve.runtime.records import A, Output, Record, Rows, Strided
from neve.runtime.steps import Steps

_INPUTS = len(Inputs._fields)
_DIFFERENTIATED_SLOTS = [Inputs._fields.index(name) for name in DIFFERENTIABLE]


class Backward(NamedTuple, Generic[A]):
    x: Inputs[A]
    options: Options
    out: Rows[A]
    lse: Strided[A]
    d_out: Strided[A]
    d_lse: Strided[A] | None
    dq: Output[A] = None
    dk: Output[A] = None
    dv: Output[A] = None
    d_sinks: Output[A] = None


def _check(call: Backward[Array], on_gpu: bool) -> Outputs:
    x = call.x
    gradients = {"dq": x.q, "dk": x.k, "dv": x.v, "d_sinks": x.sinks}
    return {name: Allocation(array.shape, array.dtype) for name, array in gradients.items() if array is not None}


def _reference(call: Backward[Tensor]) -> None:
    constants = settle_constants(call.options, call.x.q.shape[-1])
    found = reference.differentiate(call.x, constants, call.d_out, call.d_lse)
    for gradient, values in zip((call.dq, call.dk, call.dv, call.d_sinks), found, strict=True):
        if gradient is not None:
            gradient.copy_(values)


def _steps(call: Backward[Array], steps: Steps) -> None:
    if call.out.size == 0:
        for gradient in filter(None, (call.dq, call.dk, call.dv, call.d_sinks)):
            steps.run(Tensor.zero_, gradient)
        return
    x, constants = for_kernels(call.x, steps), settle_constants(call.options, call.x.q.shape[-1])
    d_out = steps.in_vectors(call.d_out) if call.d_out.strides[-1] == 1 else steps.copied(call.d_out)
    forward = Forward(call.out, call.lse, d_out, call.d_lse and steps.contiguous(call.d_lse))
    stats = launch_backward(x, constants, forward, Gradients(call.dq, call.dk, call.dv), steps)
    if x.sinks is not None:
        steps.run(_differentiate_sinks, x.sinks, call.lse, stats, call.d_sinks)


def _differentiate_sinks(sinks: Tensor, lse: Tensor, stats: Tensor, out: Tensor) -> None:
    weights = torch.exp(sinks.float() - lse).masked_fill(lse.isneginf(), 0)
    out.copy_(-(weights * stats[..., 1]).flatten(0, -2).sum(0))


_BACKWARD = Operator("attention_gradients", Backward, check=_check, reference=_reference, steps=_steps)


def differentiate(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, *, causal: bool,
    scale: float | None, mask: Tensor | None = None, alibi_slopes: Tensor | None = None, **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """For libraries that keep the output and the LSE themselves. These may be of more keys than k, as in a ring."""
    x = Inputs(q.detach(), k.detach(), v.detach(), alibi_slopes=alibi_slopes, mask=mask)
    settings, d_lse = Options(causal, scale, **options), None
    out, lse, d_out = out.detach().contiguous(), lse.detach().contiguous(), d_out.detach().to(out.dtype)
    if q.is_cpu:  # The reference works out its own softmax, so it is given its keys' share of the gradient.
        own, own_lse = torch.empty_like(out), torch.empty_like(lse)
        reference.attend(x, settle_constants(settings, q.shape[-1]), own, own_lse)
        shared = d_out * (own_lse - lse).exp().nan_to_num(0)[..., None]
        d_out, d_lse = shared.to(out.dtype), (shared * (own - out)).sum(-1)
    dq, dk, dv, _ = _BACKWARD(_backward_call(x, settings, out, lse, d_out, d_lse))
    return dq, dk, dv


def _backward_call(x: Inputs[Tensor], options: Options, *results: Any) -> Backward[Tensor]:
    # The mode is read as the pass runs, so that a compiled graph follows it too.
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    return Backward(x, options, *results)


# torch.compile, export and selective checkpointing want ops that return their results.


class _Differentiable(NamedTuple, Generic[A]):
    x: Inputs[A]
    options: Options


_RECORD: Record[_Differentiable[Tensor]] = Record(_Differentiable)
_FIELD_COUNT = len(_RECORD.fields)


def _attend(*values: Any) -> tuple[Tensor, ...]:
    x, options = _RECORD.build(values)
    operator = OPERATORS["attention" if x.layout == "dense" else "ragged_attention"]
    return tuple(operator.run_below_autograd(Attention(x, options, return_lse=True)))


def _allocate_results(*values: Any) -> tuple[Tensor, Tensor]:
    x = _RECORD.build(values).x
    return x.q.new_empty(x.out_shape()), x.q.new_empty(x.q.shape[:-1], dtype=torch.float32)


def _differentiate(*values: Any) -> tuple[Tensor, ...]:
    x, options = _RECORD.build(values[:_FIELD_COUNT])
    gradients = _BACKWARD.run_below_autograd(_backward_call(x, options, *values[_FIELD_COUNT:]))
    return tuple(x.q.new_empty(0) if gradient is None else gradient for gradient in gradients)


def _allocate_gradients(*values: Any) -> tuple[Tensor, ...]:
    inputs = [values[slot] for slot in _DIFFERENTIATED_SLOTS]
    return tuple(inputs[0].new_empty(0) if tensor is None else tensor.new_empty(tensor.shape) for tensor in inputs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    ctx.save_for_backward(*inputs[:_INPUTS], *output)
    ctx.options = Options(*inputs[_INPUTS:])
    ctx.set_materialize_grads(False)


def _find_gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, directly: bool) -> Results:
    *inputs, out, lse = ctx.saved_tensors
    results = out, lse, torch.zeros_like(out) if d_out is None else d_out, d_lse
    found = _BACKWARD.run_if_eager(_backward_call(Inputs(*inputs), ctx.options, *results)) if directly else None
    return found or _BACKWARD_OP(*inputs, *ctx.options, *results)


def _backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    gradients = dict(zip(_DIFFERENTIATED_SLOTS, _find_gradients(ctx, d_out, d_lse, False), strict=True))
    return tuple(gradients[slot] if needed else None for slot, needed in enumerate(ctx.needs_input_grad))


def _refuse_second_order(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise UnsupportedError("attention's gradients cannot be differentiated again")


_FORWARD_OP = define_functional_op(
    f"differentiable_attention({_RECORD.schema_arguments()}) -> (Tensor, Tensor)",
    run=_attend, fake=_allocate_results, backward=_backward, save=_save,
)  # fmt: skip
_BACKWARD_OP = define_functional_op(
    f"attention_backward({_RECORD.schema_arguments()}, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    run=_differentiate, fake=_allocate_gradients, backward=_refuse_second_order,
)  # fmt: skip


class _Eager(torch.autograd.Function):
    """The two ops without the dispatcher, which takes longer than a short sequence's kernels."""

    @staticmethod
    def forward(ctx: Any, call: Attention[Tensor], attend: Callable[[], Results], *differentiated: Any) -> Any:
        _save(ctx, (*call.x, *call.options), results := tuple(attend()))
        return results

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        gradients = _find_gradients(ctx, given[0], given[1], not torch.is_grad_enabled())
        return (
            None,
            None,
            *(x if needed else None for x, needed in zip(gradients, ctx.needs_input_grad[2:], strict=True)),
        )


def attend_differentiably(call: Attention[Tensor], attend: Callable[[], Results] | None) -> Results:
    x = call.x
    if attend is None:
        return _FORWARD_OP(*x, *call.options)
    results: Results = _Eager.apply(call, attend, x.q, x.k, x.v, x.sinks)  # type: ignore[no-untyped-call]
    return results
