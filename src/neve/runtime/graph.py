"""A CUDA graph that a library may record behind its user's back.

torch's own `CUDAGraph` does not serve for that. While it records, drawing random numbers fails in every other thread,
and after a recording that failed it fails in this one too.
"""

import collections
import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from neve.build.driver import load_driver

T = TypeVar("T")
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED lets any thread allocate memory and load kernels meanwhile.


class _Workspace(NamedTuple):
    """What one graph at a time has to itself. cuBLAS keeps its scratch by stream."""

    stream: torch.cuda.Stream
    pool: Any
    executable: ctypes.c_void_p


# By the stream that replays the graphs. Destroying a pool while another thread records would end the process.
_IDLE: dict[torch.cuda.Stream, list[_Workspace]] = collections.defaultdict(list)


class Graph(Generic[T]):
    """Records `function`, none of whose work is done until `replay`. It raises if the function waits for the GPU."""

    def __init__(self, function: Callable[[], T], device: torch.device) -> None:
        with torch.cuda.device(device):
            idle = _IDLE[torch.cuda.current_stream()]
            try:
                workspace = idle.pop()
            except IndexError:
                workspace = _Workspace(torch.cuda.Stream(priority=-1), torch.cuda.MemPool(), ctypes.c_void_p())
            self._device, self._executable = device, workspace.executable
            # A graph may be collected during a capture, which destroying it would spoil. Its successor does that.
            weakref.finalize(self, idle.append, workspace).atexit = False
            if self._executable:
                _call("cuGraphExecDestroy", self._executable)
                self._executable.value = None
            with torch.cuda.stream(workspace.stream), torch.cuda.use_mem_pool(workspace.pool):
                self._result = self._record(function, ctypes.c_void_p(workspace.stream.cuda_stream))

    def replay(self) -> T:
        """Returns the function's result, whose tensors the next replay overwrites."""
        with torch.cuda.device(self._device):
            _call("cuGraphLaunch", self._executable, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        return self._result

    def _record(self, function: Callable[[], T], stream: ctypes.c_void_p) -> T:
        graph = ctypes.c_void_p()
        _call("cuStreamBeginCapture_v2", stream, _RELAXED)
        try:
            try:
                result = function()
            finally:
                status = _driver().cuStreamEndCapture(stream, ctypes.byref(graph))
            _check("cuStreamEndCapture", status)
            _call("cuGraphInstantiateWithFlags", ctypes.byref(self._executable), graph, ctypes.c_ulonglong(0))
        finally:
            if graph:
                _driver().cuGraphDestroy(graph)
        return result


_driver: Callable[[], Any] = functools.cache(load_driver)


def _call(name: str, *arguments: Any) -> None:
    _check(name, getattr(_driver(), name)(*arguments))


def _check(name: str, status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"{name} failed: {(text.value or b'').decode()}")
