"""With the real compiler, which needs no GPU."""

import itertools
import os
import re
import shutil
import subprocess

import pytest
import torch

from neve.build import Kernel
from neve.build.arch import parse_target
from neve.build.cache import LOG, obtain
from neve.build.packaged import installed
from neve.build.selection import recipes_for
from neve.build.toolchain import find_toolchain
from tests.support.kernels import SAMPLED_VARIANTS, VARIANTS

pytestmark = pytest.mark.nvcc

SAMPLED = {kernel.label(variant) for kernel, variant in SAMPLED_VARIANTS}
AMPERE, _, ADA, HOPPER = TUNED = [parse_target(name) for name in ("8.0", "8.6", "8.9", "9.0")]
UNTUNED = [parse_target(name) for name in ("7.5", "10.0", "12.0")]
# Between them these have what differs among the tiers: the barriers, the loads, the products and the tiles.
SAMPLED_IN_EVERY_TIER = (
    "prefill_attention[dtype=float16, qk_dim=128, v_dim=128, converts=0, extras=0]",
    "linear[x_type=int8, w_type=int8, scale_span=128]",
)


def case(kernel, variant, *marks):
    return pytest.param(kernel, variant, id="-".join([kernel.name, *map(str, variant.values())]), marks=marks)


def served_cases():
    for target, (kernel, variant) in itertools.product((*TUNED, *UNTUNED), VARIANTS):
        if recipes_for([(kernel, variant)], [target.arch], lambda _: None):
            sampled = SAMPLED if target in (AMPERE, HOPPER) else SAMPLED_IN_EVERY_TIER * (target in UNTUNED)
            marks = () if kernel.label(variant) in sampled else pytest.mark.all_variants
            yield pytest.param(kernel, variant, target, id=f"{case(kernel, variant).id}-{target}", marks=marks)


def sass_of(kernel, variant, target):
    nvidia = os.pathsep.join([*map(str, installed("nvidia/cu*/bin")), os.environ["PATH"]])
    if not (cuobjdump := shutil.which("cuobjdump", path=nvidia)):
        pytest.skip("needs cuobjdump and nvdisasm")
    with obtain(kernel.recipe(variant, target), find_toolchain()) as module:
        return subprocess.check_output([cuobjdump, "--dump-sass", module], text=True, env={"PATH": nvidia})


@pytest.fixture(autouse=True)
def as_users_build(monkeypatch):
    monkeypatch.delenv("NVCC_APPEND_FLAGS", raising=False)


@pytest.mark.parametrize(("kernel", "variant", "target"), list(served_cases()))
def test_compiles_cleanly_and_loads(kernel, variant, target):
    """The launcher asserts that the dynamic shared memory fits the tier."""
    with obtain(kernel.recipe(variant, target), find_toolchain()) as module:
        log = module.with_name(LOG).read_text()
        dynamic = subprocess.check_output(["readelf", "--dynamic", module], text=True)
    assert f"for 'sm_{target.arch.code}'" in log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"} or target in UNTUNED
    assert "warning" not in log and "Potential Performance Loss" not in log
    assert "libcudart.so." in dynamic and not re.search(r"\[lib(torch|c10|python|cuda\.)|BIND_NOW", dynamic)
    with pytest.raises(TypeError, match=r"expected \d+ arguments, got 0"):
        kernel.load_for(target, variant)[kernel.name]()


@pytest.mark.all_variants
@pytest.mark.parametrize(
    ("kernel", "variant"), [case(k, v) for k, v in VARIANTS if not (k.archs or k.gains_over(v, AMPERE, ADA))]
)
def test_what_a_bundle_leaves_out_for_ada_has_none_of_its_instructions(kernel, variant):
    assert not re.search(r"E4M3|E5M2", sass_of(kernel, variant, ADA))


@pytest.mark.parametrize(("kernel", "variant"), [case(k, v) for k, v in SAMPLED_VARIANTS if k.name.startswith("paged")])
def test_no_copy_has_lost_its_cache_policy(kernel, variant):
    """ptxas can emit cp.async with a descriptor in an odd register, which faults. See neve/ptx/memory.cuh."""
    descriptors = re.findall(r"LDGSTS.*desc\[UR(\d+)\]", sass_of(kernel, variant, HOPPER))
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
