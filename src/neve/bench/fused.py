"""Inputs for the fused operators' suite, and the calls of each operator and of its parts."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

import neve
from neve.bench import model
from neve.bench.decoder import PAGE_SIZE
from neve.bench.fused_cases import FusedCase
from neve.bench.timing import Call


@dataclasses.dataclass(frozen=True)
class Inputs:
    case: FusedCase
    step: model.Inputs


def draw_inputs(case: FusedCase, device: str = "cuda") -> Inputs:
    return Inputs(case, model.draw_model(dataclasses.replace(case.layer, context=PAGE_SIZE), device))


def neve_call(inputs: Inputs, *, apart: bool = False) -> Call:
    """The residual grows with each call, which costs no time."""
    step, matrix = inputs.step, inputs.case.matrix
    (layer,), residual = step.decoder.layers, step.hidden
    w = getattr(layer, matrix)
    if matrix == "qkv":
        return _projection(step, apart)
    if matrix == "gate_up" and apart:
        return lambda: neve.activation(neve.linear(neve.rms_norm(residual, layer.mlp_norm), w), "silu", gated=True)
    if matrix == "gate_up":
        return lambda: neve.norm_linear(residual, layer.mlp_norm, w, activation="silu")
    if layer.router is not None:
        choices = neve.moe_route(neve.linear(residual, layer.router), step.case.top_k)
        experts = residual.clone(), layer.gate_up, w, *choices
        if apart:
            return lambda: residual.add_(neve.moe(*experts))
        return lambda: neve.moe(*experts, residual=residual, out=residual)
    x = torch.randn(len(residual), w.shape[-1]).to(residual)

    def add() -> Tensor:
        neve.add_linear_(residual, x, w)
        return residual

    return (lambda: residual.add_(neve.linear(x, w))) if apart else add


def _projection(step: model.Inputs, apart: bool) -> Call:
    case, decoder, (layer,) = step.case, step.decoder, step.decoder.layers
    places = (
        decoder.cos,
        decoder.sin,
        step.batch.positions,
        step.caches[0, :, 0],
        step.caches[0, :, 1],
        step.batch.slots,
    )
    norms: dict[str, Any] = {"q_weight": layer.q_norm, "k_weight": layer.k_norm}

    def in_parts() -> Tensor:
        heads = neve.linear(neve.rms_norm(step.hidden, layer.attention_norm), layer.qkv).unflatten(
            1, (-1, case.head_dim)
        )
        q, k, v = torch.split(heads, [case.heads, case.kv_heads, case.kv_heads], 1)
        neve.rope_append_kv_(q, k, v, *places, **norms)
        return q

    if apart:
        return in_parts
    return lambda: neve.project_qkv_(step.hidden, layer.attention_norm, layer.qkv, *places, **norms)[0]
