"""The kernels around the grouped products."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import HALF, OwnKernel

_HERE = Path(__file__).parent

MOE_ROUTE = OwnKernel(_HERE / "moe_route.cu", [{}])
MOE_SORT = OwnKernel(_HERE / "moe_sort.cu", [{}])
MOE_SUM = OwnKernel(_HERE / "moe_sum.cu", [{"dtype": dtype} for dtype in HALF])

SAMPLES: tuple[tuple[Kernel, Variant], ...] = ((MOE_ROUTE, {}), (MOE_SORT, {}), (MOE_SUM, {"dtype": "bfloat16"}))
