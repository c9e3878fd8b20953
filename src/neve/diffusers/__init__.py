"""neve in Hugging Face diffusers: an attention back end, and fused blocks."""

from typing import Any, Literal

from neve.nn.report import Report

__all__ = ["accelerate", "register"]


def register() -> None:
    """Adds the attention back ends "neve" and "neve_8bit", for `set_attention_backend` and `attention_backend`.

    Raises:
        ImportError: if diffusers is not installed.
    """
    from neve.diffusers.attention import register_backends

    register_backends()


def accelerate(model: Any, *, quant: str | None = None, precision: Literal["8bit"] | None = None) -> Report:
    """Gives a model neve's attention, and the blocks of Wan, Flux and LTX-2 neve's norms, RoPE and activations.

    A block that is compiled, has hooks or needs a gradient runs its own code, with neve's attention.

    Args:
        model: one of diffusers', such as a pipeline's `transformer`, which is changed in place.
        quant: "fp8" or "int8" rounds the blocks' linear layers by rows, and their inputs by tokens. That cannot be
            undone, and the model can then neither train nor be saved by `save_pretrained`.
        precision: "8bit" allows attention in 8 bits, as in `neve.attention`.

    Returns:
        A report, whose `taken` and `left` map the layers' names to what they run on, or why not. It prints as a table.

    Raises:
        TypeError: if `model` is not a diffusers model.
        ValueError: for another `quant` or `precision`.
        ImportError: if diffusers is not installed.
    """
    from neve.diffusers.acceleration import accelerate_model

    register()
    return accelerate_model(model, quant, precision)
