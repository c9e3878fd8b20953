"""neve in Hugging Face transformers: its layers, and quantised checkpoints."""

import os
from typing import Any

import torch

from neve.nn.report import Report

__all__ = ["accelerate", "load", "register"]

NAME = "neve"


def accelerate(model: Any, *, graphs: bool = True) -> Report:
    """Puts a model's attention, experts, norms, RoPE, MLPs and recurrent layers on neve, as far as it knows them.

    The model keeps its parameters and their names. It still saves, compiles and trains: a layer that is compiled or
    needs a gradient runs its own code, but for attention. Calling this again does no harm.

    Args:
        model: one of transformers', which is changed in place.
        graphs: whether steps of decoding run as CUDA graphs of fused layers.

    Returns:
        A report, whose `taken` and `left` map the layers' names to what they run on, or why not. It prints as a table.

    Raises:
        TypeError: if `model` is not a transformers model.
        ImportError: if transformers is not installed.
    """
    from neve.transformers.acceleration import accelerate_model

    register()
    return accelerate_model(model, NAME, graphs)


def load(
    name: str | os.PathLike[str], *, device: torch.device | str | None = None, model_class: Any = None, **options: Any
) -> Any:
    """`from_pretrained` and then `accelerate`.

    It reads AWQ, GPTQ, compressed-tensors, FP8, ModelOpt and MXFP4 checkpoints as they are published, and what
    `neve.nn.quantize_model` made. Such a model is for inference: none of its parameters requires a gradient.

    Args:
        name: a model on the Hub, or a folder.
        device: by default the GPU, if there is one.
        model_class: by default the architecture that the checkpoint names, all of whose weights it must then have.
        options: the keywords of `from_pretrained`, such as `dtype` and `revision`.

    Returns:
        The model.

    Raises:
        UnsupportedError: naming the scheme or the layer that neve lacks.
        ValueError, TypeError: if the checkpoint's tensors do not fit its configuration.
        ImportError: if transformers is not installed.
    """
    from neve.transformers.acceleration import accelerate_model
    from neve.transformers.loading import load_model

    register()
    model = load_model(name, device, model_class, {"attn_implementation": NAME, **options})
    accelerate_model(model, None, graphs=True, takes_experts="experts_implementation" not in options)
    return model


def register() -> None:
    """Lets `from_pretrained` take "neve" for the attention and the experts, and read what neve has quantised.

    A model that computes attention by itself, such as BLOOM or MPNet, keeps its eager attention, with a warning.

    Raises:
        ImportError: if transformers is not installed.
    """
    from neve.transformers.registration import register_all

    register_all()
