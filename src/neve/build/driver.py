"""Asks NVIDIA's driver itself, so that no framework is needed."""

import ctypes
from pathlib import Path

from neve.build.arch import Capability

DRIVER_REMEDY = (
    "install NVIDIA's driver; under Nix on another distribution, use `nix run` or the flake's shells, "
    "or start the program through neve-with-host-driver"
)
_NIXOS_DRIVER = Path("/run/opengl-driver/lib/libcuda.so.1")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
# The driver's own device, and that of WSL.
_DEVICE_FILES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


def load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(_NIXOS_DRIVER) if _NIXOS_DRIVER.exists() else _NIXOS_DRIVER.name)
    except OSError:
        return None


def has_gpu_without_driver() -> bool:
    """Whether the machine has an NVIDIA GPU, although this process cannot load the driver's library."""

    def is_nvidia_gpu(device: Path) -> bool:
        return (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text().startswith("0x03")

    if load_driver():
        return False
    return any(file.exists() for file in _DEVICE_FILES) or any(map(is_nvidia_gpu, _PCI_DEVICES.glob("*")))


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs."""
    version = ctypes.c_int()
    if not (driver := load_driver()) or driver.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return version.value // 1000, version.value % 1000 // 10


def current_gpu() -> Capability | None:
    """The capability of this thread's GPU, or of the first."""
    if not (driver := load_driver()) or driver.cuInit(0) != 0:
        return None
    context, device, major, minor = ctypes.c_void_p(), ctypes.c_int(0), ctypes.c_int(), ctypes.c_int()
    if driver.cuCtxGetCurrent(ctypes.byref(context)) == 0 and context:
        driver.cuCtxGetDevice(ctypes.byref(device))
    for value, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
        if driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device) != 0:
            return None
    return major.value, minor.value
