"""The collectives' kernels."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import OwnKernel

ALL_REDUCE = OwnKernel(Path(__file__).parent / "all_reduce.cu", [{}])
EXCHANGE = OwnKernel(Path(__file__).parent / "exchange.cu", [{}])

SAMPLES: tuple[tuple[Kernel, Variant], ...] = ((ALL_REDUCE, {}), (EXCHANGE, {}))
