"""The project's kernels. `neve build --kernels kernels.py --out DIR` bundles every `Kernel` defined here."""

from pathlib import Path

from neve.build import Kernel

HERE = Path(__file__).parent

SOFTSIGN = Kernel(
    "softsign",
    [HERE / "softsign.cu"],
    variants={"dtype": ["bfloat16", "float16", "float32"]},
    include_dirs=[HERE / "include"],
)
