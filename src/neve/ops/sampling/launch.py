"""What the operators that sample have in common: their options, their randomness and their scratch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from neve.ops.sampling.kernels import SAMPLE
from neve.ops.sampling.rules import chunks
from neve.runtime import tensors
from neve.runtime.launch import find_launch

_CHOICE_WORDS = 8


def split_filters(*filters: Any) -> tuple[list[Tensor | None], list[Any]]:
    """Those that are tensors, and the others; each list has None in the other's places."""
    given = [(x[None] if x.dim() == 0 else x) if isinstance(x, Tensor) else None for x in filters]
    return given, [None if isinstance(x, Tensor) else x for x in filters]


def draw_key(logits: Any, temperature: Any, seed: Any, generator: torch.Generator | None) -> Tensor | None:
    """One number from torch's generator, which advances in a replayed graph too; None if nothing needs it."""
    if not isinstance(logits, Tensor):
        raise TypeError(f"logits must be a tensor, not {type(logits).__name__}")
    if generator is not None:
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
        if seed is not None:
            raise ValueError("seed and generator are two sources of randomness: give one")
        if generator.device.type != logits.device.type:
            raise ValueError(f"generator is on {generator.device}, but logits is on {logits.device}")
    if seed is not None or (isinstance(temperature, (int, float)) and temperature == 0):
        return None
    # Compiled code cannot take the keyword, even as None.
    source: dict[str, Any] = {} if generator is None else {"generator": generator}
    return torch.randint(2**62, (1,), device=logits.device, **source)


def row_variant(logits: Tensor, probs: bool) -> dict[str, Any]:
    return {"dtype": tensors.dtype_name(logits), "probs": int(probs)}


def new_choices(logits: Tensor) -> Tensor:
    return logits.new_empty((*logits.shape[:-1], _CHOICE_WORDS), dtype=torch.float32)


def find_sampler(logits: Tensor, probs: bool, keeps_ties: bool = False) -> Callable[..., None]:
    function = find_launch(SAMPLE, logits.get_device(), **row_variant(logits, probs)).function

    def sampler(
        logits: Tensor, inputs: Sequence[Any], constants: Sequence[Any], *, ids: Any = None, logprobs: Any = None,
        distribution: Any = None, choices: Any = None, stream: int = 0, describes: bool = True, masks: bool = False,
    ) -> None:  # fmt: skip
        """`inputs` are the row indices, the filters and the randomness. `constants` are the filters' and the order."""
        summaries = logits.new_empty((*logits.shape[:-1], chunks(logits.shape[-1]), 2), dtype=torch.float32)
        outputs = ids, logprobs, distribution, summaries, choices
        function(logits, *inputs, *outputs, *constants, keeps_ties, stream, describes, masks)

    return sampler
