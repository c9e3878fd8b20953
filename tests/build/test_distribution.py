"""neve's real kernels and the example's: reproducible, installable, and usable without a compiler or a home."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import neve
from tests.support.toolkit import run_python

pytestmark = pytest.mark.nvcc

ROOT = Path(__file__).parents[2]
DEMO_VARIANT = "paged_attention[dtype=bfloat16, cache_dtype=bfloat16, head_dim=128]"

# As root, becomes a user without a passwd entry. Python's own files may be out of that user's reach,
# so all that neve needs of them is imported first.
AS_A_STRANGER = """
import concurrent.futures.thread, filelock, os, pkgutil, pwd, rich.progress, sysconfig, tvm_ffi.libinfo, neve.cli
from rich.console import Console
Console(stderr=True).print("é"), sysconfig.get_paths()
for name in [name for name in sys.modules if name.startswith("neve")]:
    del sys.modules[name]
if os.getuid() == 0:
    os.setuid(54321)
sys.path.insert(0, sys.argv.pop(1))
"""


def run(*command, **options):
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def public():
    """A folder that any user can write, with a copy of the package and the example."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "a copy")
        Path(name).chmod(0o755)
        shutil.copytree(Path(neve.__file__).parent, folder / "neve", copy_function=shutil.copyfile)
        shutil.copytree(ROOT / "examples/custom_kernel", folder / "example", copy_function=shutil.copyfile)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o777)
        yield folder


@pytest.fixture(scope="module")
def bundle(public):
    run(sys.executable, "-m", "neve", "build", "--arch", "9.0", "--only", DEMO_VARIANT, "--out", public / "bundle")
    return public / "bundle"


def test_another_user_in_another_folder_at_another_time_gets_the_same_bytes(public, bundle):
    program = AS_A_STRANGER + "from neve.cli import main; main()"
    arguments = ["build", "--arch", "sm_90a", "--only", DEMO_VARIANT, "--out", public / "again"]
    run_python(program, public, *arguments, cwd=public, env=os.environ | {"TZ": "Asia/Tokyo", "LC_ALL": "C"})
    assert contents(public / "again") == contents(bundle)
    assert "identical to a new build" in run(sys.executable, "-m", "neve", "verify", "--rebuild", bundle)


def test_internal_names_and_file_macros_are_reproducible_too(tmp_path):
    source = """#include <cassert>
    namespace { __global__ void hidden(int x) { assert(x); } __device__ int counter; }
    static __global__ void local() { ++counter; }
    __attribute__((constructor)) static void never() { if (!*__FILE__) hidden<<<1, 1>>>(1), local<<<1, 1>>>(); }"""
    for folder in (tmp_path / "one", tmp_path / "deeper/two"):
        folder.mkdir(parents=True)
        (folder / "k.cu").write_text(source)
        (folder / "k.py").write_text("from neve.build import Kernel\nK = Kernel('k', ['k.cu', 'k.cu'])")
        run(sys.executable, "-m", "neve", "build", "--kernels", "k.py", "--arch", "8.0", "--out", "out", cwd=folder)
    assert contents(tmp_path / "one/out") == contents(tmp_path / "deeper/two/out")


@pytest.mark.parametrize("home", [None, "/proc"])
def test_without_a_home_prebuilt_kernels_load_and_others_name_the_override(public, bundle, home):
    program = """
from neve.build import BuildError
from neve.build.target import choose_target
from neve.ops.attention.kernels import PAGED_ATTENTION
PAGED_ATTENTION.load_for(choose_target((9, 0)), {"dtype": "bfloat16", "cache_dtype": "bfloat16", "head_dim": 128})
pwd.getpwuid = {}.__getitem__
try:
    PAGED_ATTENTION.load_for(choose_target((12, 0)), PAGED_ATTENTION.variants[0])
except BuildError as error:
    print(error)
"""
    environment = {
        name: value for name, value in os.environ.items() if name not in ("HOME", "NEVE_CACHE_DIR", "XDG_CACHE_HOME")
    }
    environment |= {"NEVE_BUNDLE_PATH": str(bundle)} | ({"HOME": home} if home else {})
    assert "set NEVE_CACHE_DIR" in run_python(AS_A_STRANGER + program, public, env=environment)


@pytest.mark.parametrize("device", ["any", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.no_memcheck])])
def test_the_example_runs_through_the_jit_and_from_a_bundle(tmp_path, monkeypatch, device):
    example = shutil.copytree(ROOT / "examples/custom_kernel", tmp_path / "example")
    expected = "[-0.75, 0.0, 0.5]" if torch.cuda.is_available() else "softsign is loaded"
    monkeypatch.setenv("NEVE_CACHE_DIR", str(tmp_path / "cache"))
    assert expected in run(sys.executable, "run.py", cwd=example)

    arch = "{}.{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else "9.0"
    monkeypatch.setenv("NEVE_ARCHS", arch)
    run(
        sys.executable,
        "-m",
        "neve",
        "build",
        "--kernels",
        "kernels.py",
        "--only",
        "*32]",
        "--out",
        "result",
        cwd=example,
    )
    shutil.rmtree(example / "include"), shutil.rmtree(tmp_path / "cache")
    deployed = os.environ | {"NEVE_BUNDLE_PATH": "result", "NEVE_JIT": "0"}
    assert expected in run(sys.executable, "run.py", cwd=example, env=deployed)


@pytest.mark.checkout
def test_the_wheel_the_sdist_and_git_each_give_a_working_demo(tmp_path):
    clone = tmp_path / "clone"
    shutil.copytree(ROOT / "src/neve", clone / "src/neve")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
        run("git", *command.split(), cwd=clone)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", clone)
    sources = [*(tmp_path / "dist").iterdir(), f"git+{clone.as_uri()}"]
    assert len(sources) == 3
    for i, source in enumerate(sources):
        site = tmp_path / f"site{i}"
        run(
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-index",
            "--no-deps",
            "--no-build-isolation",
            "--target",
            site,
            source,
        )
        outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
        assert run(sys.executable, "-c", "import neve; print(neve.__file__)", **outside).startswith(str(site))
        assert "Check:   passed" in run(site / "bin/neve", "demo", **outside)


@pytest.mark.index
@pytest.mark.parametrize("end", ["lowest", "highest"])
def test_a_bundle_loads_at_both_ends_of_the_range_of_tvm_ffi(bundle, tmp_path, end):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (allowed,) = (r for r in map(Requirement, dependencies) if r.name == "apache-tvm-ffi")
    (lowest,) = (bound.version for bound in allowed.specifier if bound.operator == ">=")
    wanted = f"{allowed.name}=={lowest}" if end == "lowest" else allowed
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, wanted)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "NEVE_BUNDLE_PATH": str(bundle), "NEVE_JIT": "0"}
    program = """
import tvm_ffi
from neve.build.target import choose_target
from neve.ops.attention.kernels import PAGED_ATTENTION as kernel
try:
    variant = {"dtype": "bfloat16", "cache_dtype": "bfloat16", "head_dim": 128}
    kernel.load_for(choose_target((9, 0)), variant)[kernel.name]()
except TypeError as error:
    print(tvm_ffi.__file__, error)
"""
    printed = run_python(program, env=environment | {"NEVE_CACHE_DIR": str(tmp_path / "empty")})
    assert printed.startswith(str(tmp_path)) and "arguments, got 0" in printed
    assert json.loads((bundle / "manifest.json").read_text())["modules"][0]["tvm_ffi"] == metadata.version(allowed.name)


def test_a_bundle_loads_without_ldconfig_a_toolkit_or_any_program(bundle, tmp_path):
    program = """
def refuse(event, arguments):
    assert not event.startswith(("subprocess.", "os.system", "os.exec", "os.posix_spawn")), arguments
    assert event != "open" or not str(arguments[0]).startswith(("/usr/local/cuda", "/etc/ld.so")), arguments
sys.addaudithook(refuse)
from neve.build.target import choose_target
from neve.ops.attention.kernels import PAGED_ATTENTION as kernel
print(kernel.load_for(choose_target((9, 0)), {"dtype": "bfloat16", "cache_dtype": "bfloat16", "head_dim": 128}).facts())
print(*{line.split(None, 5)[-1].strip() for line in open("/proc/self/maps") if "libcudart" in line})
"""
    environment = {"PATH": "", "PYTHONPATH": os.pathsep.join(sys.path), "NEVE_BUNDLE_PATH": str(bundle)}
    environment["NEVE_CACHE_DIR"] = str(tmp_path)
    facts, *_, runtime = run_python(program, env=environment).splitlines()
    assert "piece_rows=" in facts and Path(runtime).parent == bundle


@pytest.mark.index
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba, for a torch without CUDA's libraries")
def test_the_lowest_torch_runs_the_contract_and_the_same_bundle(bundle, tmp_path):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ((lowest,),) = (r.specifier for r in map(Requirement, dependencies) if r.name == "torch")
    packages = f"python={sys.version_info.major}.{sys.version_info.minor}", f"pytorch-cpu={lowest.version}", "nomkl"
    run("micromamba", "create", "--quiet", "--yes", "--prefix", tmp_path / "env", "--channel", "conda-forge", *packages)
    # Everything but torch comes from this environment.
    program = (
        f"import site, sys, torch; site.addsitedir({sysconfig.get_path('purelib')!r}); import pytest; "
        f"assert torch.__version__.startswith({lowest.version!r}); sys.exit(pytest.main(sys.argv[1:]))"
    )
    tests = "tests/runtime", "tests/ops/test_contract_with_torch.py", "tests/ops/test_contract_of_memory.py"
    scratch = "tests/ops/test_launches.py::test_the_decode_launcher_finds_its_scratch_large_enough[hopper-False]"
    command = tmp_path / "env/bin/python", "-c", program, "-q", "-m", "not gpu", "--require=nvcc", *tests, scratch
    environment = {"NEVE_BUNDLE_PATH": str(bundle), "NEVE_JIT": "0", "PYTHONPATH": str(Path(neve.__file__).parents[1])}
    printed = run(*command, cwd=ROOT, env=os.environ | environment)
    assert " passed" in printed
