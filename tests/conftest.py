"""Decides which tests this machine can run, and says at the end which did not."""

import collections
import gc
import os
import shutil
import subprocess
import sys
import traceback

import pytest

from neve.build.errors import BuildError
from neve.build.toolchain import find_toolchain

pytest.register_assert_rewrite("tests.support", "tests.engines.judge")

# What a test can need, by marker: its name in the summary, and the command that runs such tests.
NEEDS = {
    "gpu": ("GPU", "make test-gpu"),
    "jax_gpu": ("JAX with CUDA", "make test-gpu"),
    "nvcc": ("nvcc", "make test-compile"),
    "nix": ("Nix", "make test-nix"),
    "index": ("the package index", "make test-versions"),
    "model": ("downloaded models", "make test-models"),
    "engines": ("SGLang and vLLM", "make test-plugins, or with a GPU make test-engines"),
}
OTHER_MARKERS = {
    "curated": "part of the flake's gpuCheck",
    "no_memcheck": "too slow for compute-sanitizer, or needs torch's caching allocator",
    "checkout": "reads the repository, not only the installed package",
    "all_variants": "compiles every variant; runs only with --all-variants",
}


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        choices=list(NEEDS),
        help="run the tests that need this, and fail if it is missing. Only the GPU is used unasked.",
    )
    parser.addoption("--engines", default="build/engines", metavar="DIR", help="holds an environment for each engine")
    parser.addoption("--inputs-on-cpu", action="store_true", help="send only neve's ops to the GPU, for a sanitizer")
    parser.addoption("--fuzz-seeds", default="0:12", metavar="FIRST:END", help="the fuzzer's seeds for each operator")
    parser.addoption(
        "--architecture-step", type=int, default=1, metavar="N", help="take every Nth of transformers' models"
    )
    parser.addoption("--soak-seconds", type=float, default=0, help="how long threads share each model, at least")
    parser.addoption("--all-variants", action="store_true", help="compile every variant, not only the samples")


def pytest_configure(config):
    for marker, (name, _) in NEEDS.items():
        config.addinivalue_line("markers", f"{marker}: needs {name}")
    for marker, meaning in OTHER_MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")
    # A stalled pipeline then fails its test instead of hanging the GPU.
    os.environ.setdefault("NVCC_APPEND_FLAGS", "-DNEVE_TRAP_ON_STALL")
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        return
    for need in config.getoption("require"):
        if problem := _missing(need):
            raise pytest.UsageError(f"--require={need}: {problem}")


def _missing(need):
    if need == "gpu":
        import torch

        return None if torch.cuda.is_available() else "torch sees no GPU"
    if need == "jax_gpu":
        # In a process of its own, as JAX reads its settings when it starts.
        probe = [sys.executable, "-c", "import jax, jax_tvm_ffi; jax.devices('gpu')"]
        finished = subprocess.run(
            probe, capture_output=True, env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        )
        return "JAX sees no GPU: install its CUDA plugin" if finished.returncode else None
    if need == "nix":
        return None if shutil.which("nix") else "there is no nix on PATH"
    if need == "nvcc":
        try:
            find_toolchain()
        except BuildError as error:
            return str(error)
    return None


def pytest_collection_modifyitems(config, items):
    available = set(config.getoption("require"))
    if not _missing("gpu"):
        available.add("gpu")
    if not config.getoption("all_variants"):
        items[:] = [item for item in items if not item.get_closest_marker("all_variants")]
    for item in items:
        if need := next((need for need in NEEDS if item.get_closest_marker(need) and need not in available), None):
            item.add_marker(pytest.mark.skip(f"needs {need}"))
    items[:] = _thinned(items, int(os.environ.get("NEVE_TEST_CASE_STEP", "1")))


def _thinned(items, step):
    """Every `step`-th case of the tests that have many. Each starts elsewhere, so no operator is always left out."""
    cases = collections.defaultdict(list)
    for item in items:
        if not any(map(item.get_closest_marker, ("skip", "model"))):
            cases[item.path, item.originalname].append(item)
    dropped = {
        item
        for start, own in enumerate(cases.values())
        for place, item in enumerate(own, start)
        if len(own) > 2 * step and place % step
    }
    return [item for item in items if item not in dropped]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Most tests are in bfloat16, which Turing refuses. tests/build/test_own.py holds it to that, and to no more."""
    try:
        return (yield)
    except Exception as error:
        if item.get_closest_marker("gpu") and "is not served on Turing" in str(error):
            # A CUDA graph that these hold would otherwise be freed during some later capture, and spoil it.
            traceback.clear_frames(error.__traceback__)
            pytest.skip("Turing refuses the call")
        raise


def pytest_collection_finish():
    # Or every full collection of garbage would walk through torch, JAX, transformers and all the tests' items again.
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    if reasons:
        terminalreporter.section("did not run")
    for need, (name, command) in NEEDS.items():
        if count := reasons.pop(f"needs {need}", 0):
            terminalreporter.line(f"{count:4} tests need {name}: {command}")
    for reason, count in reasons.items():
        terminalreporter.line(f"{count:4} tests: {reason}")


@pytest.fixture(autouse=True)
def same_draws():
    """So that a failure repeats, whichever tests ran before it."""
    import torch

    torch.manual_seed(0)


@pytest.fixture
def gpu(request):
    """The device for tensors that must reach a kernel."""
    if not request.config.getoption("inputs_on_cpu"):
        yield "cuda"
        return
    from tests.support.routing import RunKernelsOn

    with RunKernelsOn("cuda"):
        yield "cpu:0"  # Not "cpu", for which tests take small sizes.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"


@pytest.fixture
def patch_steps(monkeypatch):
    """`monkeypatch.setattr` for what decides a call's steps, which the operators' cache would otherwise remember."""
    from neve.runtime.operator import forget_signatures

    def patch(module, name, value):
        monkeypatch.setattr(module, name, value)
        forget_signatures()

    yield patch
    forget_signatures()
