"""The package as a whole: its layers, its import and its wheel."""

import ast
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import neve
from neve.check.samples import SAMPLES
from tests.support.kernels import KERNELS, SAMPLED_VARIANTS
from tests.support.toolkit import run_python

PACKAGE = Path(neve.__file__).parent
ROOT = Path(__file__).parents[1]
# Those that import JAX or an engine are tested in tests/jax and tests/engines.
MODULES = [
    module.name
    for module in pkgutil.walk_packages(neve.__path__, "neve.")
    if not re.search(r"jax|engines\.\w+\.|(transformers|diffusers)\.", module.name)
]
LAYERS = {
    "build": 1,
    "runtime": 2,
    "ops": 3,
    "jax": 4,
    "nn": 4,
    "compat": 4,
    "transformers": 4,
    "diffusers": 4,
    "bench": 5,
    "check": 5,
    "engines": 5,
    "cli": 6,
}
# Each may import only those before it.
FAMILIES = "quant kv_cache rows attention indexer recurrent gemm moe sampling speculative comm extras"


def imports_of(path):
    """The parts of each of neve's modules that the file imports, after `neve` itself."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]:
                if name.partition(".")[0] == "neve":
                    yield name.split(".")[1:]


def test_imports_point_one_way():
    for path in PACKAGE.glob("*/**/*.py"):
        layer = LAYERS[path.relative_to(PACKAGE).parts[0]]
        for parts in imports_of(path):
            # `neve` itself stands for the operators.
            assert LAYERS[parts[0] if parts else "ops"] <= layer, f"{path} imports {parts}"


def test_the_engines_plugins_import_only_public_names():
    for path in PACKAGE.glob("engines/**/*.py"):
        for parts in imports_of(path):
            assert parts[:1] in ([], ["engines"]) or parts in (["build"], ["compat"]), f"{path} imports {parts}"
        assert set(re.findall(r"(?<![\w.])neve\.(\w+)", path.read_text())) <= {
            *neve.__all__,
            *["__version__", "build", "compat", "engines"],
        }


def test_families_import_in_one_direction():
    order = FAMILIES.split()
    assert sorted(order) == sorted(path.parent.name for path in PACKAGE.glob("ops/*/kernels.py"))
    for place, family in enumerate(order):
        folder = PACKAGE / "ops" / family
        for path in folder.rglob("*.py"):
            for parts in imports_of(path):
                assert parts and (parts[0] != "ops" or parts[1] in order[: place + 1]), f"{path} imports {parts}"
        # What C++ shares between families is in include/.
        for path in folder.rglob("*.cu*"):
            for header in re.findall(r'#include "(.*)"', path.read_text()):
                assert (path.parent / header).resolve().is_relative_to(folder.resolve()), f"{path} includes {header}"


def test_kernels_ask_for_features_and_never_for_a_generation():
    assert not [path for path in PACKAGE.rglob("*.cu*") if "NEVE_HOPPER" in path.read_text()]


def test_no_statements_are_chained_with_commas():
    """clang-format would leave them on one line."""
    for path in PACKAGE.rglob("*.cu*"):
        text = re.sub(r"//.*|#(.*\\\n)*.*", "", path.read_text())
        while (flatter := re.sub(r"\([^(){}]*\)|\[[^][{}]*\]", "@", text)) != text:
            text = flatter
        chained = re.findall(
            r"^ *(?:else )?(?:(?:if|for)[\w ]*@ )?[\w.@>:-]+(?: \S?= [^;,<{(]+|@), [^}\n]*;$", text, re.M
        )
        assert not chained, path


def test_what_must_work_without_torch():
    """JAX runs attention's checks and steps."""
    for_jax = ("checks", "select", "decode.steps", "prefill.steps", "backward.steps")
    names = [name for name in MODULES if name.startswith(("neve.build", "neve.cli")) or name.endswith(".kernels")]
    names += [f"neve.ops.attention.{name}" for name in for_jax]
    assert run_python(f"import {', '.join(names)}; print(sys.modules['torch'])") == "None"


def test_importing_does_nothing():
    program = f"""
import importlib, logging, os, sys, torch
events = []
def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event.startswith(("subprocess.", "socket.", "os.mkdir", "os.system", "ctypes.dlopen")):
        events.append((event, arguments))
sys.addaudithook(watch)
handlers = logging.root.handlers[:]
for name in {MODULES}:
    importlib.import_module(name)
print(events, torch.cuda.is_initialized(), logging.root.handlers == handlers, "tvm_ffi" in sys.modules)
"""
    printed = subprocess.check_output(
        [sys.executable, "-B", "-c", program], text=True, env={**os.environ, "HOME": "/absent"}
    )
    assert printed.strip() == "[] False True False"


def test_every_public_operator_has_a_sample_and_every_kernel_a_compile_check():
    assert {sample.operator for sample in SAMPLES} == {name for name in neve.__all__ if name.islower()}
    assert {k.name for k, variant in SAMPLED_VARIANTS if variant in k.variants} == {k.name for k in KERNELS}
    assert set(neve.__all__) <= set(dir(neve))
    assert all(getattr(neve, name).__name__ == name for name in neve.__all__)
    with pytest.raises(AttributeError, match="has no attribute 'absent'"):
        neve.absent  # noqa: B018


@pytest.mark.checkout
def test_the_generated_header_is_current():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/wgmma_operands.py"], text=True)
    assert printed == (PACKAGE / "include/neve/ptx/wgmma_operands.cuh").read_text()


def test_inline_ptx_stays_in_one_folder():
    with_ptx = {
        path.parent
        for path in PACKAGE.rglob("*.cu*")
        if "asm volatile" in path.read_text() or "asm(" in path.read_text()
    }
    assert with_ptx == {PACKAGE / "include/neve/ptx"}


@pytest.mark.checkout
def test_the_wheel_holds_every_source(tmp_path):
    shutil.copytree(ROOT / "src/neve", tmp_path / "src/neve", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    sources = {str(path.relative_to(tmp_path / "src")) for path in (tmp_path / "src").rglob("*") if path.is_file()}
    # By way of the sdist, so that it is checked too.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    assert wheel.name == f"neve-{neve.__version__}-py3-none-any.whl"
    assert sources <= set(zipfile.ZipFile(wheel).namelist())
    # Without it torch opens every command with a warning.
    assert b"Requires-Dist: numpy\n" in zipfile.ZipFile(wheel).read(f"neve-{neve.__version__}.dist-info/METADATA")
    assert {str(source.relative_to(PACKAGE.parent)) for kernel in KERNELS for source in kernel.sources} <= sources


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_a_child_that_is_forked_after_the_import_can_use_the_gpu():
    program = f"""
import importlib, os, torch, neve
for name in {MODULES}:
    importlib.import_module(name)
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
if os.fork():
    raise SystemExit(os.wait()[1])
out, lse = torch.ones(1, 1, 8, device="cuda"), torch.zeros(1, 1, device="cuda")
print(neve.merge_attention(out, lse, 3 * out, lse)[0].sum().item())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "16.0"
