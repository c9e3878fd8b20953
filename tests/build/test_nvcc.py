"""With the real compiler, which needs no GPU."""

import os
import re
import shutil
import subprocess

import pytest
import torch

from neve.build import Kernel
from neve.build.arch import Target, parse_archs
from neve.build.cache import LOG, obtain
from neve.build.packaged import installed, packaged
from neve.build.toolchain import find_toolchain
from tests.support.kernels import SAMPLED_VARIANTS, VARIANTS

pytestmark = pytest.mark.nvcc

SAMPLED = {kernel.label(variant) for kernel, variant in SAMPLED_VARIANTS}
TARGETS = [Target(arch, arch) for arch in parse_archs(packaged("archs"))]


def skip_unless_served(kernel, arch):
    if kernel.archs and arch not in kernel.archs:
        pytest.skip("the kernel is for Hopper only")


def case(kernel, variant, *marks):
    return pytest.param(kernel, variant, id="-".join([kernel.name, *map(str, variant.values())]), marks=marks)


@pytest.fixture(autouse=True)
def as_users_build(monkeypatch):
    monkeypatch.delenv("NVCC_APPEND_FLAGS", raising=False)


@pytest.mark.parametrize(
    "target",
    # The oldest and the newest have the two tiers' code between them.
    [pytest.param(x, marks=() if x in (TARGETS[0], TARGETS[-1]) else pytest.mark.all_variants) for x in TARGETS],
    ids=str,
)
@pytest.mark.parametrize(
    ("kernel", "variant"),
    [case(k, v) if k.label(v) in SAMPLED else case(k, v, pytest.mark.all_variants) for k, v in VARIANTS],
)
def test_compiles_cleanly_and_loads(kernel, variant, target):
    skip_unless_served(kernel, target.arch)
    with obtain(kernel.recipe(variant, target), find_toolchain()) as module:
        log = module.with_name(LOG).read_text()
        dynamic = subprocess.check_output(["readelf", "--dynamic", module], text=True)
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
    assert "warning" not in log and "Potential Performance Loss" not in log
    assert "libcudart.so." in dynamic and not re.search(r"\[lib(torch|c10|python|cuda\.)|BIND_NOW", dynamic)
    with pytest.raises(TypeError, match=r"expected \d+ arguments, got 0"):
        kernel.load_for(target, variant)[kernel.name]()


@pytest.mark.all_variants
@pytest.mark.parametrize("arch", parse_archs("8.6 8.9 10.0 12.0"), ids=str)
@pytest.mark.parametrize(("kernel", "variant"), [case(k, v) for k, v in SAMPLED_VARIANTS])
def test_compiles_for_other_gpus(kernel, variant, arch):
    """The launcher asserts that the dynamic shared memory fits the smallest of them."""
    skip_unless_served(kernel, arch)
    with obtain(kernel.recipe(variant, Target(arch, arch)), find_toolchain()) as module:
        log = module.with_name(LOG).read_text()
    assert f"for 'sm_{arch.code}'" in log and "warning" not in log


@pytest.mark.parametrize(("kernel", "variant"), [case(k, v) for k, v in SAMPLED_VARIANTS if k.name.startswith("paged")])
def test_no_copy_has_lost_its_cache_policy(kernel, variant):
    """ptxas can emit cp.async with a descriptor in an odd register, which faults. See neve/ptx/memory.cuh."""
    nvidia = os.pathsep.join([*map(str, installed("nvidia/cu*/bin")), os.environ["PATH"]])
    if not (cuobjdump := shutil.which("cuobjdump", path=nvidia)):
        pytest.skip("needs cuobjdump and nvdisasm")
    (hopper,) = parse_archs("9.0a")
    with obtain(kernel.recipe(variant, Target(hopper, hopper)), find_toolchain()) as module:
        sass = subprocess.check_output([cuobjdump, "--dump-sass", module], text=True, env={"PATH": nvidia})
    descriptors = re.findall(r"LDGSTS.*desc\[UR(\d+)\]", sass)
    assert descriptors and all(int(register) % 2 == 0 for register in descriptors)


def test_paths_stay_text_and_arguments_are_checked(tmp_path, monkeypatch):
    """nvcc would let a shell expand any of them."""
    witness = tmp_path / "expanded"
    monkeypatch.setenv("WITNESS", str(witness))
    folder = tmp_path / "a $(touch $WITNESS) `touch $WITNESS`: b, 'c' | névé"
    (folder / "headers").mkdir(parents=True)
    (folder / "headers/factor.h").write_text("constexpr int kFactor = 3;")
    (folder / "k.cu").write_text(
        """#include <factor.h>
        #include <neve/ffi.h>
        void fill(neve::Tensor out, int64_t count, double value) {
          neve::require(count <= out.size(0), "count is too large");
          for (int i = 0; i < count; ++i) out.data<float>()[i * out.stride(0)] = kFactor * value;
        }
        NEVE_EXPORT(fill, fill)"""
    )
    monkeypatch.setenv("NEVE_CACHE_DIR", str(folder / "cache"))
    monkeypatch.chdir(folder)
    fill, out = Kernel("k", "k.cu", include_dirs="headers").load().fill, torch.zeros(6)
    fill(out[1::2], 2, 5)
    assert out.tolist() == [0, 15, 0, 15, 0, 0] and not witness.exists()
    with pytest.raises(ValueError, match="count is too large"):
        fill(out, 7, 1.0)
    with pytest.raises(TypeError, match="argument 1 must be an integer"):
        fill(out, 1.5, 1.0)
