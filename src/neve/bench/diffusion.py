"""Times a block of an accelerated diffusers model beside diffusers' own, in bfloat16 under `torch.compile`."""

import copy
import functools
import importlib.util
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import neve
from neve.bench.diffusion_cases import CASES, DiffusionCase
from neve.bench.timing import Call, Timer, medians_in_turns

_AUDIO_TOKENS_OF_A_FRAME = 8


def obstacle() -> str | None:
    """Why the suite cannot run here, if it cannot."""
    return "it needs diffusers" if importlib.util.find_spec("diffusers") is None else None


def measure(*, with_stock: bool) -> Iterator[tuple[DiffusionCase, dict[str, float]]]:
    """Microseconds for each case's block, by implementation."""
    for _, group in itertools.groupby(CASES, lambda case: case.title):
        cases = list(group)
        yield from time_calls(cases, make_calls(cases, with_stock))


def build_model(name: str, device: str, dtype: torch.dtype, **settings: Any) -> Any:
    """With random weights. Those that a checkpoint keeps in float32 stay so."""
    import diffusers

    torch.manual_seed(0)
    with torch.device(device):
        model = getattr(diffusers, name)(**settings).eval()
    for path, weight in model.named_parameters():
        if not set(path.split(".")) & set(model._keep_in_fp32_modules or ()):
            weight.data = weight.data.to(dtype)
    return model


def draw_arguments(model: Any, batch: int, grid: tuple[int, int, int], text_tokens: int) -> dict[str, Any]:
    """What a pipeline would give the model in one step."""
    config, (frames, height, width), generator = model.config, grid, torch.Generator().manual_seed(1)
    dtype = model.proj_out.weight.dtype

    def randn(*shape: int) -> Tensor:
        return torch.randn(batch, *shape, generator=generator).to(model.device, dtype)

    timestep = torch.linspace(300, 700, batch, device=model.device)
    if "text_dim" in config:  # Wan
        latents = randn(config.in_channels, frames, 2 * height, 2 * width)
        return {
            "hidden_states": latents,
            "encoder_hidden_states": randn(text_tokens, config.text_dim),
            "timestep": timestep,
        }
    latents = randn(frames * height * width, config.in_channels)
    if "joint_attention_dim" in config:  # Flux
        places = torch.cartesian_prod(*map(torch.arange, grid)).to(latents)
        return {
            "hidden_states": latents, "encoder_hidden_states": randn(text_tokens, config.joint_attention_dim),
            "pooled_projections": randn(config.pooled_projection_dim), "timestep": timestep / 1000, "img_ids": places,
            "txt_ids": places.new_zeros(text_tokens, 3),
        }  # fmt: skip
    audio_tokens = frames * _AUDIO_TOKENS_OF_A_FRAME
    return {
        "hidden_states": latents, "audio_hidden_states": randn(audio_tokens, config.audio_in_channels),
        "encoder_hidden_states": randn(text_tokens, config.caption_channels), "timestep": timestep, "sigma": timestep,
        "audio_encoder_hidden_states": randn(text_tokens, config.caption_channels), "num_frames": frames,
        "height": height, "width": width, "audio_num_frames": audio_tokens,
    }  # fmt: skip


@torch.no_grad()
def make_calls(
    cases: Sequence[DiffusionCase], with_stock: bool, device: str = "cuda", **settings: Any
) -> dict[Any, Call]:
    """neve's by their cases, which are of one block, and diffusers' by its name."""
    first = cases[0]
    # Of Flux's 38 blocks with one stream, all but the first are given two views of one tensor.
    depth = {"num_layers": 1, **({"num_single_layers": 2} if "Flux" in first.model else {})}
    stock = build_model(first.model, device, torch.bfloat16, **depth | settings)
    block, seen = getattr(stock, first.blocks)[-1], []
    with block.register_forward_pre_hook(lambda _, *given: seen.append(given), with_kwargs=True):
        stock(**draw_arguments(stock, 1, first.grid, first.text_tokens))
    arguments, options = seen[0]
    calls: dict[Any, Any] = {}
    for case in cases:
        precisions: dict[str, Any] = {"quant": "fp8", "precision": "8bit"} if case.in_8_bits else {}
        neve.diffusers.accelerate(ours := copy.deepcopy(stock), **precisions)
        calls[case] = getattr(ours, case.blocks)[-1]
    if with_stock:
        torch.compiler.reset()
        for layer in block.modules():
            if hasattr(layer, "processor"):
                layer.processor._attention_backend = "_native_cudnn" if device == "cuda" else "native"
        calls["compiled"] = torch.compile(block, dynamic=False, fullgraph=True)
    return {key: torch.no_grad()(functools.partial(call, *arguments, **options)) for key, call in calls.items()}


def time_calls(
    cases: Sequence[DiffusionCase], calls: dict[Any, Call]
) -> Iterator[tuple[DiffusionCase, dict[str, float]]]:
    timers = {key: Timer([call], repeats=False) for key, call in calls.items()}
    medians = medians_in_turns(timers, lambda timer, _: timer.microseconds())
    stock = {key: time for key, time in medians.items() if isinstance(key, str)}
    for case in cases:
        yield case, {"neve": medians[case], **stock}
