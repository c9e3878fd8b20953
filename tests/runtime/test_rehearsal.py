import threading

import pytest
import torch

import neve
from neve.build import BuildError, background
from neve.build.kernel import Kernel
from neve.runtime import exports, tensors
from neve.runtime.gpu import describe_gpu
from neve.runtime.operator import forget_signatures
from neve.runtime.rehearsal import rehearse


@pytest.fixture
def launches(monkeypatch):
    """CPU tensors take a GPU's route, with modules that exist once the background has built them."""
    launched = []

    def load_for(kernel, target, variant):
        compilers, recipe = background.BACKGROUND.get(), kernel.recipe(variant, target)
        if compilers and recipe not in compilers.builds:
            compilers.compile(recipe, None)
        if compilers:
            compilers.check_ready(recipe)
        return {kernel.name: lambda *arguments: launched.append(kernel.name)}

    monkeypatch.setattr(tensors, "find_gpu", lambda _: describe_gpu((9, 0), 132))
    monkeypatch.setattr(Kernel, "load_for", load_for)
    monkeypatch.setattr(background, "job_limit", lambda: 4)
    exports.load_launcher.cache_clear()
    forget_signatures()
    yield launched
    exports.load_launcher.cache_clear()
    forget_signatures()


def test_modules_are_compiled_at_once_and_no_stand_in_is_left(launches, monkeypatch):
    both_started, results, progress = threading.Barrier(2), [], []
    monkeypatch.setattr(background, "_fill_cache", lambda *arguments: both_started.wait(30))

    def program():
        results.append(neve.activation(neve.rms_norm(torch.ones(3, 64)), "silu", gated=True))

    rehearse(program, lambda *counts: progress.append(counts))
    assert torch.equal(results[0], torch.zeros(3, 32)) and progress[-1] == (2, 2)
    launches.clear()
    program()
    assert len(set(launches)) == 2


def test_a_failed_build_ends_it(launches, monkeypatch):
    def fail(*arguments):
        raise BuildError("nvcc failed")

    monkeypatch.setattr(background, "_fill_cache", fail)
    with pytest.raises(BuildError, match="nvcc failed"):
        rehearse(lambda: neve.rms_norm(torch.ones(3, 64)), lambda *counts: None)
    assert background.BACKGROUND.get() is None
