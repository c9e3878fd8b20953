"""`flashinfer.jit.env`"""

from pathlib import Path

FLASHINFER_WORKSPACE_DIR = Path("/tmp/neve/flashinfer")
"""vLLM names a folder of its own cache after this path's last two parts. Nothing is written here."""
