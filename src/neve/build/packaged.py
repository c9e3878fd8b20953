"""What a packager fixes in packaged.json, so that the JIT works with no variable set.

`archs` is the list to build for where there is no GPU; the flake takes its pin from there. The Nix package adds
the paths `bundles`, `cuda_home`, `cxx` and `ninja`.
"""

import json
from pathlib import Path
from typing import Any


def packaged(key: str) -> Any:
    """None where the packager set nothing."""
    return json.loads(Path(__file__).with_suffix(".json").read_bytes()).get(key)
