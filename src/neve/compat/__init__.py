"""Other kernel libraries' interfaces, as thin adapters over neve's operators.

`site/` holds a module under each library's name, and the metadata of those whose version engines ask for. Nothing is
shadowed until that folder is on Python's path.
"""

import os
import sys
from pathlib import Path

__all__ = ["install"]

_SITE = Path(__file__).with_name("site")


def install(*, recurrent: bool = False) -> None:
    """Makes the other libraries' names import neve's adapters, here and in the processes that this one starts.

    They are `flashinfer`, `sgl_kernel`, `sgl_fa3`, `flash_attn`, `flash_attn_3`, `flash_attn_interface`,
    `flash_attn_jax`, `deep_gemm` and `ltx_kernels`.

    Args:
        recurrent: whether `fla`, `causal_conv1d` and `mamba_ssm` join them. Programs also train with those, which
            neve's adapters cannot.

    Raises:
        RuntimeError: if one of the real libraries has been imported already.
        ValueError: if neve is installed under a path that PYTHONPATH cannot hold.
    """
    folders = [_SITE, _SITE.with_name("site_recurrent")] if recurrent else [_SITE]
    for name in sorted(path.stem for folder in folders for path in folder.glob("[!_]*.py")):
        if sys.modules.get(name) is not None and sys.modules[name].__name__ != f"{__name__}.{name}":
            raise RuntimeError(f"{name} is imported already: call neve.compat.install() before that, or use `neve run`")
    sites = [str(folder) for folder in folders]
    if os.pathsep in sites[0]:
        raise ValueError(f"PYTHONPATH cannot hold {_SITE}, as its name has a {os.pathsep!r}: install neve elsewhere")
    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join([*sites, *(entry for entry in inherited if entry not in sites)])
    sys.path[:] = [*sites, *(entry for entry in sys.path if entry not in sites)]
