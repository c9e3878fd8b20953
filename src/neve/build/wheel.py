"""Packs a bundle as a wheel, in which neve finds it once it is installed."""

import base64
import hashlib
import io
import platform
import zipfile
from collections.abc import Mapping
from pathlib import Path

from packaging.utils import canonicalize_name

from neve.build.bundle import WHEEL_FOLDER
from neve.build.cache import write_atomically
from neve.build.version import __version__


def write_wheel(folder: Path, name: str, bundle: Mapping[str, bytes]) -> Path:
    stem, tag = canonicalize_name(name).replace("-", "_"), f"py3-none-linux_{platform.machine()}"
    info = f"{stem}-{__version__}.dist-info"
    files = {f"{WHEEL_FOLDER}/{stem}/{file}": content for file, content in sorted(bundle.items())}
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {__version__}\n".encode()
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nGenerator: neve\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()
    record = "".join(f"{path},sha256={_digest(content)},{len(content)}\n" for path, content in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path, content in files.items():
            member = zipfile.ZipInfo(path)  # Dated 1980, so that the wheel is reproducible too.
            member.external_attr = 0o100644 << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(wheel := folder / f"{stem}-{__version__}-{tag}.whl", packed.getvalue())
    return wheel


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
