"""Tiny models of Wan, Flux and LTX-2, in sizes that the kernels of a GPU take."""

import copy

import torch

from neve.bench.diffusion import build_model, draw_arguments

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 128, "num_layers": 2}
_WAN = {**_HEADS, "in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 384}
_FLUX = {**_HEADS, "in_channels": 16, "num_single_layers": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
_LTX = {
    **_HEADS, "in_channels": 16, "out_channels": 16, "cross_attention_dim": 256, "audio_in_channels": 16,
    "audio_out_channels": 16, "audio_num_attention_heads": 2, "audio_cross_attention_dim": 128, "caption_channels": 32,
}  # fmt: skip
_GATED = dict.fromkeys(
    ["gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod", "perturbed_attn"], True
)
MODELS = {
    "wan": ("WanTransformer3DModel", _WAN),
    "wan-from-image": ("WanTransformer3DModel", {**_WAN, "image_dim": 32, "added_kv_proj_dim": 256}),
    "wan-timestep-by-token": ("WanTransformer3DModel", {**_WAN, "cross_attn_norm": False}),
    "flux": ("FluxTransformer2DModel", _FLUX),
    "ltx2": ("LTX2VideoTransformer3DModel", _LTX),
    "ltx2-gated": (
        "LTX2VideoTransformer3DModel",
        {**_LTX, **_GATED, "rope_type": "split", "norm_elementwise_affine": True},
    ),
}
GRID = (2, 4, 6)


def build(name, device="cpu", dtype=None):
    """The norms' weights are drawn too, as ones would hide which norm is used where."""
    dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
    model = build_model(MODELS[name][0], "cpu", dtype, **MODELS[name][1])
    for path, weight in model.named_parameters():
        if weight.dim() == 1 and "norm" in path:
            weight.data += 0.3 * torch.randn_like(weight)
    return model.to(device)


def arguments_for(name, model, grid=GRID):
    arguments = draw_arguments(model, 2, grid, 512 if name == "wan-from-image" else 24)
    like = arguments["hidden_states"]
    if name == "wan-from-image":
        arguments["encoder_hidden_states_image"] = torch.randn(2, 9, 32).to(like)
    if name == "wan-timestep-by-token":
        arguments["timestep"] = 1000 * torch.rand(2, grid[0] * grid[1] * grid[2]).to(like.device)
    if name.startswith("ltx2"):
        seen = (torch.arange(24) >= torch.tensor([[0], [7]])).to(like.device, torch.int64)
        arguments |= {"encoder_attention_mask": seen, "audio_encoder_attention_mask": seen}
    return arguments


def run(model, arguments):
    return torch.cat([x.flatten().float() for x in model(**arguments, return_dict=False)])


def widened(model, arguments):
    """Both in float32. Flux rounds its timestep to the latents' dtype, so that is rounded here too."""
    wide = {name: x.float() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in arguments.items()}
    if "img_ids" in arguments:
        wide["timestep"] = (arguments["timestep"].to(model.dtype) * 1000).float() / 1000
    return copy.deepcopy(model).float(), wide


@torch.no_grad()
def exact_result(model, arguments):
    return run(*widened(model, arguments))


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()
