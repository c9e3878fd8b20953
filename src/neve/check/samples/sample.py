"""A sample call of an operator, and its comparison with the reference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import neve
from neve.check.samples.draws import Tensors


@dataclass(frozen=True)
class Sample:
    operator: str
    draw: Callable[[int], Tensors]
    """From a number of tokens to the call's tensors, on the CPU. Their shapes depend on that number alone."""
    written: tuple[str, ...] = ()
    constants: Mapping[str, Any] = field(default_factory=dict)
    vectors: tuple[str, ...] = ()
    """One-dimensional tensors that are a row, and so must be contiguous."""
    differentiable: tuple[str, ...] = ()
    any_rank: bool = False
    """Whether the first tensor may have more dimensions, whatever the others have."""
    call: Callable[..., Any] | None = None
    """In place of the operator, where that does not take the tensors themselves."""
    form: str = ""
    """What tells it from the operator's other samples."""

    @property
    def name(self) -> str:
        return f"{self.operator}, {self.form}" if self.form else self.operator

    @property
    def function(self) -> Callable[..., Any]:
        return self.call or getattr(neve, self.operator)

    @property
    def quantizes(self) -> bool:
        return "quant" in self.constants

    def arguments(self, device: str, tokens: int = 7, seed: int = 0, dtype: torch.dtype = torch.bfloat16) -> Tensors:
        """`dtype` is that of the tensors of 16 bits."""
        torch.manual_seed(seed)
        return {
            name: x.to(device, dtype if x.dtype == torch.bfloat16 else x.dtype) for name, x in self.draw(tokens).items()
        }

    def run(self, arguments: Tensors) -> tuple[Tensor, ...]:
        """What the call returns, then what it updates."""
        returned = self.function(**arguments, **self.constants)
        if isinstance(returned, neve.Quantized):
            returned = returned.data, returned.scale
        returned = () if returned is None else (returned,) if isinstance(returned, Tensor) else returned
        return (*returned, *(arguments[name] for name in self.written))

    def assert_agree(self, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        """They may differ as two roundings of the same values do. Integers must be equal."""
        for actual, reference in zip(results, expected, strict=True):
            unit = torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0
            if "states" in self.written:  # A state in float32 is a sum of products in the tokens' precision.
                unit = torch.finfo(results[0].dtype).eps
            torch.testing.assert_close(actual.cpu().double(), reference.double(), rtol=4 * unit, atol=4 * unit)
