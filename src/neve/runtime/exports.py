"""What a kernel's module exports: its launcher, and the facts that only C++ knows. Needs no framework."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from neve.build.arch import Capability, parse_target
from neve.build.kernel import Constant, Kernel
from neve.runtime.gpu import Gpu

if TYPE_CHECKING:
    from tvm_ffi import Module

# XLA wants a tensor that is updated in place among both the inputs and the results. This suffix names the first.
_BEFORE = "_before"


@functools.cache
def parameters(kernel: Kernel) -> dict[str, str]:
    """The C++ type of each of the launcher's parameters, by name and in order.

    They are read from its source, which every module is checked against before it is loaded.
    """
    declaration = re.search(rf"^void {kernel.name}\((.*?)\)", kernel.sources[0].read_text("utf-8"), re.M | re.S)
    assert declaration, f"{kernel.sources[0]} has no launcher named {kernel.name}"
    return {name: kind for kind, name in map(str.split, declaration[1].split(","))}


@functools.cache
def _argument_names(kernel: Kernel) -> tuple[tuple[str, ...], int]:
    names = tuple(name.removesuffix(_BEFORE) for name in parameters(kernel))
    return names, len(set(names))


def in_order(kernel: Kernel, arguments: Mapping[str, Any]) -> list[Any]:
    """Binds arguments to the launcher's parameters by name. Each must be given, if only as None."""
    names, count = _argument_names(kernel)
    try:
        if len(arguments) == count:
            return [arguments[name] for name in names]
    except KeyError:
        pass
    missing, unknown = sorted(set(names) - set(arguments)), sorted(set(arguments) - set(names))
    raise RuntimeError(f"a fault in neve: the launch of {kernel.name} lacks {missing} and has no place for {unknown}")


@functools.cache
def load_launcher(kernel: Kernel, gpu: Gpu, /, **variant: Constant) -> Callable[..., None]:
    """The environment is read on a variant's first call only."""
    launcher: Callable[..., None] = load_module(kernel, gpu, variant)[kernel.name]
    return launcher


@functools.cache
def read_facts(kernel: Kernel, gpu: Gpu, /, **variant: Constant) -> tuple[dict[str, int], ...]:
    """What follows from the variant's templates and `sizeof`s: a line of named integers for each tile, or just one."""
    lines = load_module(kernel, gpu, variant)["facts"]().splitlines()
    return tuple({name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", line)} for line in lines)


@functools.cache
def served_capability(kernel: Kernel, gpu: Gpu, /, **variant: Constant) -> Capability:
    """Whose instructions the variant's module has. A bundle's may be for an older GPU of the same family."""
    return kernel.served_target(parse_target(gpu.target_name), variant).arch.capability


def load_module(kernel: Kernel, gpu: Gpu, variant: Mapping[str, Constant]) -> "Module":
    return kernel.load_for(parse_target(gpu.target_name), variant)
