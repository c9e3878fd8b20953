"""What a user has selected: an engine that the plugin must know, and the parts of its models that neve serves."""

import importlib.metadata
import os

from packaging.specifiers import SpecifierSet

import neve

SUPPORTED_VERSIONS = {"sglang": ("0.5.17", "1.0.1"), "vllm": ("0.26.0",)}
"""The plugins reach into the engines, whose insides change with each release."""

PARTS = ("attention", "linear", "experts", "rope", "recurrent", "all_reduce")
# The collectives have not run between two GPUs.
_DEFAULT_PARTS = "attention linear experts rope recurrent"


def is_supported(engine: str) -> bool:
    installed = importlib.metadata.version(engine)
    return any(installed in SpecifierSet(f"=={version}.*") for version in SUPPORTED_VERSIONS[engine])


def check_version(engine: str) -> None:
    if not is_supported(engine):
        raise neve.UnsupportedError(
            f"neve's plugin is for {engine} {' and '.join(SUPPORTED_VERSIONS[engine])}, but this is "
            f"{importlib.metadata.version(engine)}: install one of those, or choose another attention backend"
        )


def selected_parts() -> tuple[str, ...]:
    """Those that `NEVE_PARTS` lists. Attention is always among them, as it is what selects the plugin."""
    setting = os.environ.get("NEVE_PARTS", "").strip() or _DEFAULT_PARTS
    named = {"attention", *setting.lower().replace("-", "_").replace(",", " ").split()}
    if unknown := sorted(named - set(PARTS)):
        raise ValueError(f"NEVE_PARTS names {unknown[0]!r}: the parts are {', '.join(PARTS)}")
    return tuple(part for part in PARTS if part in named)
