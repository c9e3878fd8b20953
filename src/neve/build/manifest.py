"""A bundle's manifest. docs/bundles.md specifies it; every later release must go on reading each format."""

import json
import re
import reprlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from packaging.version import Version

from neve.build.arch import parse_target
from neve.build.errors import BuildError
from neve.build.version import __version__

MANIFEST = "manifest.json"
FORMAT = 1
_MOST_BYTES = 32 << 20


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
    headers: list[str] = field(default_factory=list)
    """What `Recipe.outside_headers` gave. Manifests of neve 0.1.0 lack it."""
    revision: str = ""
    """The revision of the sources, if whoever built it named one."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            words = [value] if declared.type is str else value
            if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
                raise ValueError(f"{declared.name} is {reprlib.repr(value)}")
        for name in (self.file, self.runtime, *self.libraries):
            if not re.fullmatch(r"\w[\w.+-]{0,254}", name, re.ASCII):
                raise ValueError(f"{reprlib.repr(name)} is not the name of a file in the bundle")
        for name in ("target", "platform", "tvm_ffi", "neve"):
            if len(getattr(self, name)) > 100:
                raise ValueError(f"{name} is {reprlib.repr(getattr(self, name))}")
        parse_target(self.target), Version(self.tvm_ffi), Version(self.neve)

    def __str__(self) -> str:
        return f"{self.variant} for {self.target}"


def read_manifest(folder: Path) -> list[Entry]:
    path = folder / MANIFEST
    try:
        if (size := path.stat().st_size) > _MOST_BYTES:
            raise BuildError(f"{path} has {size} bytes; a manifest may have at most {_MOST_BYTES}")
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            found = reprlib.repr(manifest["format"])
            raise BuildError(f"{path} has format {found}; neve {__version__} reads up to {FORMAT}")
        if not isinstance(manifest["modules"], list):
            raise ValueError("modules is not a list")
        known = [declared.name for declared in fields(Entry)]
        return [Entry(**{name: module[name] for name in known if name in module}) for module in manifest["modules"]]
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise BuildError(f"{path} is damaged, or not a manifest of neve's: {error!s:.300}") from None


def manifest_bytes(entries: Iterable[Entry]) -> bytes:
    return json.dumps({"format": FORMAT, "modules": list(map(asdict, sorted(entries)))}, indent=1).encode() + b"\n"
