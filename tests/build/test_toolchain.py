import os
import shutil
import sys

import pytest

from neve.build import BuildError, Kernel, loader, toolchain
from neve.build.arch import Arch
from neve.build.toolchain import find_toolchain
from tests.support.toolkit import SOURCE, StubToolkit, write_script


@pytest.fixture
def path(tmp_path, monkeypatch):
    """The only folder on PATH, on a machine with a C++ compiler and no CUDA."""
    folder = tmp_path / "path"
    folder.mkdir()
    for program in ("g++", "as", "ld", "cat", "dirname", "readlink", "ninja"):
        if found := shutil.which(program):
            (folder / program).symlink_to(found)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site-packages")])
    monkeypatch.setattr(toolchain, "SYSTEM_CUDA", tmp_path / "usr/local/cuda")
    monkeypatch.setattr(toolchain, "packaged", {}.get)
    for name in ("NEVE_CUDA_HOME", "CUDA_HOME", "CXX"):
        monkeypatch.delenv(name, raising=False)
    return folder


def found_runtime():
    toolchain._find_toolchain.cache_clear()
    return find_toolchain().toolkit.runtime


def test_the_places_are_searched_in_order(path, tmp_path, monkeypatch):
    assert StubToolkit(tmp_path / "usr/local/cuda").runtime == found_runtime()
    assert StubToolkit(tmp_path / "site-packages/nvidia/cu99").runtime == found_runtime()
    on_path = StubToolkit(tmp_path / "opt")
    write_script(path / "nvcc", f'exec {on_path.nvcc} "$@"')
    assert on_path.runtime == found_runtime()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    assert StubToolkit(tmp_path / "home").runtime == found_runtime()
    monkeypatch.setattr(toolchain, "packaged", {"cuda_home": str(tmp_path / "nix")}.get)
    assert StubToolkit(tmp_path / "nix").runtime == found_runtime()
    monkeypatch.setenv("NEVE_CUDA_HOME", str(tmp_path / "chosen"))
    assert StubToolkit(tmp_path / "chosen").runtime == found_runtime()


def test_each_toolkit_gets_the_compiler_that_it_came_with(path, tmp_path, monkeypatch):
    packages_cxx = write_script(tmp_path / "c++", f'exec {path}/g++ "$@"')
    settings = {"cuda_home": str(StubToolkit(tmp_path / "nix").home), "cxx": str(packages_cxx)}
    monkeypatch.setattr(toolchain, "packaged", settings.get)
    monkeypatch.setenv("CUDA_HOME", str(StubToolkit(tmp_path / "host", "12.8.93").home))
    assert find_toolchain().cxx == (str(packages_cxx),)
    assert find_toolchain(driver=(12, 8)).cxx == (str(path / "g++"),)


@pytest.mark.parametrize("spelling", ["{}", "{}/", ":{}", "{}:", "/nowhere:{}", "~/my cuda"])
def test_spellings_of_cuda_home(path, tmp_path, monkeypatch, spelling):
    stub = StubToolkit(tmp_path / "my cuda")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", spelling.format(stub.home))
    assert found_runtime() == stub.runtime


@pytest.mark.parametrize(
    "layout",
    [{"lib": "lib64"}, {"lib": "lib/x86_64-linux-gnu"}, {"include": "targets/x/include", "lib": "targets/x/lib"}],
    ids=["installer", "debian", "conda"],
)
def test_layouts(path, tmp_path, monkeypatch, layout):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    assert StubToolkit(tmp_path / "cuda", **layout).runtime == found_runtime()


def test_an_unusable_cuda_home_is_passed_over_with_a_warning(path, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(StubToolkit(tmp_path / "old", "11.8.89").home))
    wheel = StubToolkit(tmp_path / "site-packages/nvidia/cu99")
    with pytest.warns(UserWarning, match="CUDA_HOME: .* is version 11.8.89; using"):
        assert found_runtime() == wheel.runtime


def test_without_a_toolkit_the_error_names_the_variant_the_places_and_the_fix(path, source, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "")
    with pytest.raises(BuildError) as error:
        Kernel("k", source, variants={"width": [8]}).load(width=8)
    for part in ("k[width=8] for sm_", "CUDA_HOME:", "PATH:", "NVIDIA's wheels:", "usr/local/cuda", "pip install"):
        assert part in str(error.value)


def test_a_missing_cxx_is_named(path, toolkit, monkeypatch):
    monkeypatch.setenv("CXX", "g++-0")
    with pytest.raises(BuildError, match=r"no C\+\+ compiler was found as g\+\+-0"):
        find_toolchain()


def test_the_selected_runtime_is_linked_whatever_is_on_the_linkers_path(toolkit, tmp_path, monkeypatch):
    other = StubToolkit(tmp_path / "other", "98.0.0").runtime
    other.with_name("libcudart.so").symlink_to(other)
    monkeypatch.setenv("LIBRARY_PATH", os.fspath(other.parent))
    source = tmp_path / "k.cu"
    source.write_text('extern "C" int stubRuntimeVersion();\n#define VALUE stubRuntimeVersion()\n' + SOURCE)
    assert Kernel("k", source, link_flags="-Wl,-z,defs").load().value() == 99
    (module,) = (tmp_path / "cache").rglob("*.so")
    assert b"libcudart.so.99" in module.read_bytes() and b"libcudart.so.98" not in module.read_bytes()


def test_the_toolkit_is_one_that_the_driver_and_the_gpu_can_use(path, tmp_path, monkeypatch):
    new, old = StubToolkit(tmp_path / "new", "13.0.88"), StubToolkit(tmp_path / "old", "12.8.93")
    (new.home / "gpus").write_text("sm_90 sm_121")
    monkeypatch.setenv("PATH", f"{new.nvcc.parent}:{old.nvcc.parent}:{path}")
    assert [find_toolchain(driver=own).toolkit.nvcc for own in ((13, 0), (12, 8))] == [new.nvcc, old.nvcc]
    monkeypatch.setenv("PATH", f"{old.nvcc.parent}:{new.nvcc.parent}:{path}")
    assert [find_toolchain([Arch(gpu)]).toolkit.nvcc for gpu in ((9, 0), (12, 1))] == [old.nvcc, new.nvcc]
    with pytest.raises(BuildError, match=r"12.8.93 cannot build for 12.1\n.*13.0.88, but the driver is for CUDA 12"):
        find_toolchain([Arch((12, 1))], (12, 8))


def test_the_jit_does_not_compile_what_the_driver_cannot_run(path, toolkit, source, monkeypatch):
    monkeypatch.setattr(loader, "driver_version", lambda: (12, 8))
    with pytest.raises(BuildError, match=r"(?s)99.0.1, but the driver is for CUDA 12.*update the driver"):
        Kernel("k", source).load()
    assert not toolkit.calls


def test_cxx_is_a_command_line(toolkit, source, tmp_path, monkeypatch):
    launcher = write_script(tmp_path / "a launcher", f'echo "$1 $2" >> {tmp_path}/launched; exec "$@"')
    monkeypatch.setenv("CXX", f"'{launcher}' g++ -O1")
    toolkit.before_compiling('"${1#-ccbin=}" --version > /dev/null || exit 1')
    assert Kernel("k", source).load().value() == 1
    assert (tmp_path / "launched").read_text().splitlines() == ["g++ -O1"] * 3
    assert " -O1" in find_toolchain().identity
