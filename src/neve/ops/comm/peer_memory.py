"""Memory that another process can map, straight from the driver: torch's expandable segments cannot be."""

import ctypes
from ctypes import byref, c_size_t, c_uint64
from typing import Any

import torch

from neve.build.driver import load_driver

_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 64),)


def allocate(size: int) -> int:
    _call("cuMemAlloc_v2", byref(address := c_uint64()), c_size_t(size))
    return address.value


def free(address: int) -> None:
    _call("cuMemFree_v2", c_uint64(address))


def clear(address: int, size: int) -> None:
    _call("cuMemsetD8_v2", c_uint64(address), 0, c_size_t(size))
    torch.cuda.synchronize()


def bytes_from(address: int) -> int:
    """Returns the bytes from that address to the end of its allocation."""
    _call("cuMemGetAddressRange_v2", byref(start := c_uint64()), byref(size := c_size_t()), c_uint64(address))
    return start.value + size.value - address


def export(address: int) -> str:
    _call("cuIpcGetMemHandle", byref(handle := _Handle()), c_uint64(address))
    return bytes(handle).hex()


def attach(exported: str) -> int:
    handle = _Handle.from_buffer_copy(bytes.fromhex(exported))
    _call("cuIpcOpenMemHandle_v2", byref(address := c_uint64()), handle, _ENABLE_PEER_ACCESS)
    return address.value


def detach(address: int) -> None:
    _call("cuIpcCloseMemHandle", c_uint64(address))


def _call(name: str, *arguments: Any) -> None:
    torch.cuda.synchronize()  # Also makes the device's context current in this thread.
    driver: Any = load_driver()
    if status := getattr(driver, name)(*arguments):
        driver.cuGetErrorString(status, byref(text := ctypes.c_char_p()))
        raise RuntimeError(f"{name}: {(text.value or b'').decode()} ({status})")
