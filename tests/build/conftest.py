import pytest

from neve.build import loader, toolchain
from neve.build.driver import driver_version
from tests.support.toolkit import SOURCE, StubToolkit


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in (
        "NEVE_ARCHS",
        "NEVE_TIER",
        "TORCH_CUDA_ARCH_LIST",
        "MAX_JOBS",
        "NEVE_JIT",
        "NEVE_BUNDLE_PATH",
        "NEVE_RECORD",
        "NEVE_BUILD_SAMPLES",
    ):
        monkeypatch.delenv(name, raising=False)
    yield
    toolchain._find_toolchain.cache_clear()


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    stub = StubToolkit(tmp_path / "cuda")
    monkeypatch.setenv("NEVE_CUDA_HOME", str(stub.home))
    monkeypatch.setenv("NEVE_CACHE_DIR", str(tmp_path / "cache"))
    if driver_version():  # A real driver is too old for the stub.
        monkeypatch.setattr(loader, "driver_version", lambda: None)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(stub.write_driver()), prepend=":")
    return stub


@pytest.fixture
def source(tmp_path):
    """Its module's `value()` is the constant in value.h, at first 1."""
    folder = tmp_path / "sources"
    folder.mkdir()
    (folder / "value.h").write_text("#define VALUE 1\n")
    (folder / "kernel.cu").write_text('#include "value.h"\n' + SOURCE)
    return folder / "kernel.cu"
