"""What packaging provides, so that neve works with no variable set.

In packaged.json, `archs` is the list to build for where there is no GPU; the flake takes its pin from there.
The Nix package adds the paths `bundles`, `cuda_home`, `cxx` and `ninja`.
"""

import glob
import json
import sys
from pathlib import Path
from typing import Any


def packaged(key: str) -> Any:
    """None where the packager set nothing."""
    return json.loads(Path(__file__).with_suffix(".json").read_bytes()).get(key)


def installed(pattern: str) -> list[Path]:
    """What other wheels have put on Python's path."""
    # Not Path.glob, which raises on a folder that may not be read.
    matches = ((site, sorted(glob.glob(pattern, root_dir=site or None))) for site in sys.path)  # noqa: PTH207
    return [Path(site, name).absolute() for site, names in matches for name in names]
