"""The first half of a fused block: attention or a gated delta rule, from the norm to the residual sum."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import neve
from neve.nn.norms import Norm
from neve.nn.serving import served_forward
from neve.transformers.decoding.cache import StepCache
from neve.transformers.decoding.projection import Norms, Projection, RmsNorm
from neve.transformers.functions import OwnForward, own_rotation
from neve.transformers.masks import StepMask
from neve.transformers.references import first_alike


class StepInputs(NamedTuple):
    cache: StepCache
    rows: Tensor
    """0, 1, 2 and so on: each request's row of the rotary tables, and its slot among the recurrent states."""
    keywords: dict[str, Any]
    """What the model passes to a block."""


class _Form(NamedTuple):
    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    norms_heads: bool = False
    options: Mapping[str, str] = {}
    """By each more keyword of `paged_attention`, the layer's attribute that holds its value."""
    has_gate: bool = False
    """Each head of q is then followed by the gate of that head's result."""


# These also pass a sliding window to attention, or do not. It is the mask that says what a query sees.
_ATTENTION = {
    "llama.LlamaAttention": _Form(),
    "mistral.MistralAttention": _Form(),
    "qwen2.Qwen2Attention": _Form(),
    "qwen3.Qwen3Attention": _Form(norms_heads=True),
    "qwen3_vl.Qwen3VLTextAttention": _Form(norms_heads=True),
    "glm4_moe.Glm4MoeAttention": _Form(norms_heads=True),
    "qwen3_5.Qwen3_5Attention": _Form(norms_heads=True, has_gate=True),
    "gpt_oss.GptOssAttention": _Form(options={"sinks": "sinks"}),
    "gemma2.Gemma2Attention": _Form(options={"softcap": "attn_logit_softcapping"}),
    "gemma3.Gemma3Attention": _Form(norms_heads=True),
    "phi3.Phi3Attention": _Form(("qkv_proj",)),
}


class FusedAttention:
    description = "attention"

    def __init__(self, layer: Any) -> None:
        reference, forward = first_alike(layer, _ATTENTION), served_forward(layer)
        if reference is None or not isinstance(forward, OwnForward) or forward.rope is None or not own_rotation(layer):
            raise neve.UnsupportedError("its attention is not like Llama's")
        self._layer, self._form, self._rope = layer, _ATTENTION[reference], forward.rope
        self._head_norms: dict[str, Any] = {}
        self._head_options = None
        if self._form.norms_heads and hasattr(layer, "q_norm"):
            q, k = RmsNorm.of(layer.q_norm), RmsNorm.of(layer.k_norm)
            if q.weight is None or k.weight is None or q.options != k.options:
                raise neve.UnsupportedError("the norms of its heads are not like Qwen3's")
            self._head_norms, self._head_options = {"q_weight": q.weight, "k_weight": k.weight}, q.options
        self._qkv = Projection(*(getattr(layer, name) for name in self._form.projections))
        self._output = Projection(layer.o_proj)

    def __call__(self, residual: Tensor, norms: Norms, step: StepInputs) -> None:
        layer, norm, mask = self._layer, norms.before, step.keywords["attention_mask"]
        k_cache, v_cache, pages = step.cache.buffers[layer.layer_idx]
        cos, sin = step.keywords["position_embeddings"]
        if not isinstance(mask, StepMask) or cos.shape[1:] != (1, self._rope.table_width):
            raise neve.UnsupportedError("its blocks get a mask or rotary tables of another kind")
        cos, sin = (table[:, 0].expand(len(residual), -1) for table in self._rope.tables(cos, sin))
        options: dict[str, Any] = {
            "cos": cos,
            "sin": sin,
            "positions": step.rows,
            "interleaved": self._rope.interleaved,
        }
        options |= {"k_cache": k_cache, "v_cache": v_cache, "slots": pages.slots, **self._head_norms}
        gate = None
        if self._qkv.matrix and not self._form.has_gate and self._head_options in (None, norm.options):
            weight, bias = self._qkv.matrix
            q = neve.project_qkv_(residual, norm.weight, weight, bias=bias, **norm.options, **options)[0]
        else:
            heads, kv_heads = self._qkv(residual, norm).unflatten(1, (-1, layer.head_dim)), k_cache.shape[2]
            q, k, v = torch.tensor_split(heads, [-2 * kv_heads, -kv_heads], 1)
            q, gate = (q[:, ::2], q[:, 1::2]) if self._form.has_gate else (q, None)
            neve.rope_append_kv_(q, k, v, **options, **(self._head_options or {}))
        options = {keyword: getattr(layer, name) for keyword, name in self._form.options.items()}
        x: Any = mask.attend(q, k_cache, v_cache, scale=layer.scaling, **options).flatten(1)
        if gate is not None:
            x = neve.gated_rms_norm(x, gate, kind="sigmoid", normalize=False, group_size=layer.head_dim)
        self._output.add_to(residual, x, norms.after)


class FusedDeltaRule:
    description = "gated delta rule"

    def __init__(self, layer: Any) -> None:
        reference = first_alike(layer, ("qwen3_5.Qwen3_5GatedDeltaNet", "qwen3_next.Qwen3NextGatedDeltaNet"))
        if reference is None or layer.activation != "silu" or not isinstance(served_forward(layer.norm), Norm):
            raise neve.UnsupportedError("its recurrent layer is not like Qwen3.5's")
        self._layer, self._goes_by_key_heads = layer, reference.startswith("qwen3_next")
        parts = ("qkvz", "ba") if self._goes_by_key_heads else ("qkv", "z", "b", "a")
        self._input = Projection(*(getattr(layer, f"in_proj_{part}") for part in parts))
        self._output = Projection(layer.out_proj)

    def __call__(self, residual: Tensor, norms: Norms, step: StepInputs) -> None:
        layer, states = self._layer, step.cache.stand_in.layers[self._layer.layer_idx]
        if not states.has_previous_state[0]:
            raise neve.UnsupportedError("a recurrent layer has no state yet")
        projected, heads = self._input(residual, norms.before), layer.num_v_heads
        if self._goes_by_key_heads:
            ordered = layer.fix_query_key_value_ordering(*torch.tensor_split(projected[:, None], [-2 * heads], -1))
            *qkv, z, b, a = (x.flatten(1) for x in ordered)
            mixed = torch.cat(qkv, 1)
        else:
            mixed, z, b, a = torch.tensor_split(projected, [layer.conv_dim, -2 * heads, -heads], 1)
        x = neve.conv_delta_rule_(
            mixed, layer.conv1d.weight[:, 0], states.conv_states[0].mT, a, b, states.recurrent_states[0], step.rows,
            conv_bias=layer.conv1d.bias, a_log=layer.A_log, dt_bias=layer.dt_bias,
        )  # fmt: skip
        self._output.add_to(residual, layer.norm(x, z.unflatten(1, x.shape[1:])).flatten(1), norms.after)
        if hasattr(states, "cumulative_length_linear"):
            step.cache.counts.append(states.cumulative_length_linear)
