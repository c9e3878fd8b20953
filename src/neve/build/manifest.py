"""A bundle's manifest. docs/bundles.md specifies it; every later release must go on reading each format."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from packaging.version import Version

from neve.build.arch import parse_target
from neve.build.errors import BuildError
from neve.build.version import __version__

MANIFEST = "manifest.json"
FORMAT = 1


@dataclass(frozen=True, order=True)
class Entry:
    variant: str
    target: str
    file: str
    sha256: str
    source_key: str
    include_key: str
    flags: list[str]
    libraries: list[str]
    runtime: str
    runtime_sha256: str
    compiler: str
    platform: str
    tvm_ffi: str
    neve: str

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            words = [value] if field.type is str else value
            if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
                raise ValueError(f"{field.name} is {value!r}")
        for name in (self.file, self.runtime, *self.libraries):
            if not re.fullmatch(r"\w[\w.+-]*", name, re.ASCII):
                raise ValueError(f"{name!r} is not the name of a file in the bundle")
        parse_target(self.target), Version(self.tvm_ffi), Version(self.neve)

    def __str__(self) -> str:
        return f"{self.variant} for {self.target}"


def read_manifest(folder: Path) -> list[Entry]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            raise BuildError(f"{path} has format {manifest['format']!r}; neve {__version__} reads up to {FORMAT}")
        if not isinstance(manifest["modules"], list):
            raise ValueError("modules is not a list")
        return [Entry(**{field.name: module[field.name] for field in fields(Entry)}) for module in manifest["modules"]]
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise BuildError(f"{path} is damaged, or not a manifest of neve's: {error!r}") from None


def manifest_bytes(entries: Iterable[Entry]) -> bytes:
    return json.dumps({"format": FORMAT, "modules": list(map(asdict, sorted(entries)))}, indent=1).encode() + b"\n"
