"""Makes an engine take a machine without a GPU for one with an H100, so that it imports what it would there."""

import importlib.abc
import importlib.machinery
import sys
import types
from unittest import mock

import torch

# Those of the engines' dependencies that are large, and that nothing here calls.
_ABSENT = {"IPython", "cuda", "cutlass", "llguidance", "openai_harmony", "torchvision", "triton", "xgrammar"}


class _Anything(type):
    """Each of its attributes is a class, a decorator and a number."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})

    def __call__(cls, *arguments, **options):
        return arguments[0] if len(arguments) == 1 and callable(arguments[0]) else cls

    def __getitem__(cls, key):
        return cls


class _AnyModule(types.ModuleType):
    __version__ = "3.6.0"

    def __getattr__(self, name):
        return getattr(_Anything("module", (), {}), name)


class _AbsentPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in _ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _AnyModule(spec.name)

    def exec_module(self, module):
        pass


def pretend():
    # These two must see the machine as it is.
    import torch._dynamo
    import torch._inductor.utils
    import transformers.modeling_utils  # noqa: F401

    sys.meta_path.append(_AbsentPackages())
    card = types.SimpleNamespace(name="NVIDIA H100", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30)
    torch.version.cuda = "13.0"
    answers = {
        "is_available": True, "device_count": 1, "current_device": 0, "get_device_capability": (9, 0),
        "get_device_name": card.name, "get_device_properties": card, "is_current_stream_capturing": False,
    }  # fmt: skip
    for name, answer in answers.items():
        mock.patch.object(torch.cuda, name, return_value=answer).start()
