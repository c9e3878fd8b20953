"""Makes an engine take a machine without a GPU for one with an H100, so that it imports what it would there."""

import importlib.abc
import importlib.machinery
import sys
import types
from unittest import mock

import torch

# Those of the engines' dependencies that are large, and that nothing here calls.
_ABSENT = {"IPython", "cuda", "cutlass", "llguidance", "openai_harmony", "sentencepiece", "torchvision", "xgrammar"}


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

    def __iter__(cls):
        return iter(())

    def __get_pydantic_core_schema__(cls, *arguments):
        return {"type": "any"}


class _AnyModule(types.ModuleType):
    __version__ = "1.0"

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


def fill_absent_packages():
    # The tests' own environment has one that is too new for the engines' transformers.
    sys.modules["kernels"] = None
    sys.meta_path.append(_AbsentPackages())


def pretend_h100():
    # These must see the machine as it is.
    for name in ("torch._dynamo", "torch._inductor.utils", "transformers.modeling_utils"):
        importlib.import_module(name)
    card = types.SimpleNamespace(name="NVIDIA H100", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30)
    torch.version.cuda = "13.0"
    answers = {
        "is_available": True, "device_count": 1, "current_device": 0, "get_device_capability": (9, 0),
        "get_device_name": card.name, "get_device_properties": card, "is_current_stream_capturing": False,
    }  # fmt: skip
    for name, answer in answers.items():
        mock.patch.object(torch.cuda, name, return_value=answer).start()
