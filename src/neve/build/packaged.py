"""What a packager fixes, so that the JIT works with no variable set. The Nix package fills it in.

The keys are `cuda_home`, `cxx` and `ninja` (paths) and `archs` (the list to build for where there is no GPU).
"""

SETTINGS: dict[str, str] = {}
