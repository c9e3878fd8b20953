"""The kernels around the grouped products."""

from pathlib import Path

from neve.build.kernel import Kernel, Variant
from neve.build.own import HALF, own_kernel

_HERE = Path(__file__).parent

MOE_ROUTE = own_kernel(_HERE / "moe_route.cu", [{}])
MOE_SORT = own_kernel(_HERE / "moe_sort.cu", [{}])
MOE_SUM = own_kernel(_HERE / "moe_sum.cu", [{"dtype": dtype} for dtype in HALF])

SAMPLES: tuple[tuple[Kernel, Variant], ...] = ((MOE_ROUTE, {}), (MOE_SORT, {}), (MOE_SUM, {"dtype": "bfloat16"}))
