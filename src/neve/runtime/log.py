"""`NEVE_LOG=1`: says which kernels, tiles and torch functions each new signature was given."""

import sys
from collections.abc import Iterable
from typing import Any

from neve.runtime.arrays import Array
from neve.runtime.steps import Launch, Steps


def log_steps(operator: str, values: Iterable[Any], steps: Steps) -> None:
    arrays = ", ".join(f"{x.name}: {x.dtype}{list(x.shape)}" for x in values if type(x) is Array and x.slot >= 0)
    lines = [f"neve: {operator}({arrays}) for {steps.gpu.target_name}"]
    for step in steps.steps:
        if isinstance(step, Launch):
            scalars = (f"{name}={x}" for name, x in step.arguments.items() if isinstance(x, int | float))
            lines.append(f"  {step.kernel.label(step.variant)} {' '.join(scalars)}")
        else:
            lines.append(f"  torch: {step.function.__name__.lstrip('_')}")
    print("\n".join(lines), file=sys.stderr, flush=True)
