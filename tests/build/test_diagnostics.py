"""`neve doctor`, `neve list` and `neve cache`."""

import json
import os
import shutil
import sys

import pytest
from click.testing import CliRunner

from neve.build import BuildError, Kernel, bundle, toolchain
from neve.build.cache import cache_dir, entries
from neve.cli import main
from tests.support.kernels import KERNELS
from tests.support.toolkit import run_python

pytestmark = pytest.mark.usefixtures("toolkit")


def neve(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def machine(monkeypatch):
    """Sets what the driver reports. It has no bundles."""
    module = sys.modules["neve.cli.doctor"]
    monkeypatch.setattr(bundle, "packaged", {}.get)

    def report(gpu, driver):
        monkeypatch.setattr(module, "current_gpu", lambda: gpu)
        monkeypatch.setattr(module, "driver_version", lambda: driver)

    report(None, None)
    return report


def problems():
    result = neve("doctor", "--json")
    findings = json.loads(result.stdout)
    assert list(findings) == ["gpu", "driver", "torch", "toolchain", "cache", "bundles"]
    found = {name: finding["detail"] for name, finding in findings.items() if finding["status"] == "problem"}
    assert result.exit_code == bool(found) and all(findings[name]["fix"] for name in found)
    return found


def test_a_machine_without_a_gpu_has_no_problem(machine):
    assert problems() == {}
    assert "nvcc 99.0.1" in neve("doctor").stdout and not cache_dir().exists()


def test_doctor_finds_an_old_gpu_an_old_driver_and_a_torch_without_cuda(machine, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    machine((7, 0), (12, 4))
    found = problems()
    assert (
        "capability 7.0" in found["gpu"] and "CUDA 12.4" in found["driver"] and "cannot use the GPU" in found["torch"]
    )


@pytest.mark.parametrize("gpu", [(7, 5), (8, 0), (12, 0)], ids=str)
def test_a_gpu_that_does_without_some_kernels_has_no_problem_for_that(machine, gpu):
    machine(gpu, (99, 0))
    assert not {"gpu", "bundles"} & set(problems())


def test_doctor_finds_a_bad_cache_and_a_bad_bundle(machine, tmp_path, monkeypatch):
    cache_dir().mkdir()
    cache_dir().chmod(0o777)
    (tmp_path / "manifest.json").write_text("{")
    monkeypatch.setenv("NEVE_BUNDLE_PATH", str(tmp_path))
    found = problems()
    assert "any user could" in found["cache"] and "manifest.json is damaged" in found["bundles"]


def test_doctor_works_without_any_compiler(machine, toolkit, monkeypatch):
    def no_toolkit(*_):
        return iter([("PATH", None)])

    shutil.rmtree(toolkit.home)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(toolchain, "_nvcc_candidates", no_toolkit)
    assert list(problems()) == ["bundles"]
    assert "Set CUDA_HOME" in neve("doctor").stdout


def test_list_shows_every_kernel_and_variant_without_torch():
    printed = run_python("from neve.cli import main; main(['list', '--variants'])")
    assert all(kernel.label(variant) in printed for kernel in KERNELS for variant in kernel.variants)
    assert "paged_attention: 24 variants, for 7.5 and later" in printed and "head_dim: 64, 128, 192, 256" in printed


def test_prune_removes_what_has_not_been_used(source):
    def load(name):
        Kernel(name, source).load()

    load("old"), load("used")
    for entry in entries():
        os.utime(entry, (0, 0))
    load("used")
    (cache_dir() / "notes").write_text("not neve's")
    assert neve("cache", "path").stdout.strip() == str(cache_dir()) and "in 2 entries" in neve("cache", "size").stdout
    assert "in 1 entries" in neve("cache", "prune").stdout
    assert [entry.name.partition("-")[0] for entry in entries()] == ["used"]
    neve("cache", "prune", "--days", 0)
    assert not entries() and (cache_dir() / "notes").exists()


def test_a_world_writable_cache_is_refused_and_never_made(source):
    umask = os.umask(0)
    try:
        Kernel("k", source).load()
    finally:
        os.umask(umask)
    assert not any(path.stat().st_mode & 0o002 for path in (cache_dir(), *entries(), *cache_dir().rglob("*.so")))
    for folder in (entries()[0], cache_dir()):
        folder.chmod(0o1777)
        with pytest.raises(BuildError, match=f"any user could put code into the kernel cache at {folder}:"):
            Kernel("k", source).load()


def test_prune_removes_nothing_that_neve_did_not_write(source):
    Kernel("k", source).load()
    (own,) = entries()
    theirs = [cache_dir() / "v1" / name for name in ("llama-3-8b/lock", f"data-{'0' * 32}/rows.csv")] + [own / "notes"]
    for file in theirs:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    (cache_dir() / "v1/an-empty-folder").mkdir()
    assert "in 0 entries" in neve("cache", "prune", "--days", 0).stdout
    assert all(file.exists() for file in theirs) and (cache_dir() / "v1/an-empty-folder").exists()


def test_doctor_finds_a_cache_on_a_noexec_mount(machine, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result([0] * 8 + [os.ST_NOEXEC, 255]))
    assert "noexec mount" in problems()["cache"]
