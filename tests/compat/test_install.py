"""How the peers' names come to mean neve. Each test has processes of its own."""

import importlib
import inspect
import os
import pkgutil
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import neve.compat

PEERS = ["deep_gemm", "flash_attn", "flash_attn_interface", "flashinfer", "ltx_kernels", "sgl_kernel"]


def python(program, *, under_neve=False, check=True, **options):
    command = [sys.executable, "-m", "neve", "run", "--"] * under_neve + [sys.executable, "-c", program]
    finished = subprocess.run(command, text=True, capture_output=True, **options)
    assert finished.returncode == 0 or not check, finished.stderr
    return finished


def before_the_path(folder):
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def test_importing_neve_shadows_nothing():
    program = f"import importlib.util as u, neve.compat; print([s.origin for s in map(u.find_spec, {PEERS}) if s])"
    assert str(Path(neve.compat.__file__).parent) not in python(program).stdout


def test_install_comes_before_a_real_peer_here_and_in_children(tmp_path):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("__version__ = 'real'")
    program = f"""
import importlib, os, subprocess, sys, neve
neve.compat.install()
print(*(importlib.import_module(name).__name__ for name in {PEERS}), flush=True)
paths = sys.path[:], os.environ["PYTHONPATH"]
neve.compat.install()
assert paths == (sys.path, os.environ["PYTHONPATH"])
subprocess.run([sys.executable, "-c", "import flash_attn; print(flash_attn.__version__)"], check=True)
"""
    printed = python(program, env=before_the_path(tmp_path)).stdout
    assert printed.split() == [*(f"neve.compat.{name}" for name in PEERS), "2.8.3+neve"]
    late = python("import flash_attn, neve; neve.compat.install()", check=False, env=before_the_path(tmp_path))
    assert "RuntimeError: flash_attn is imported already" in late.stderr


def test_submodules_metadata_and_absent_names():
    program = """
import importlib.metadata, importlib.util, pytest, torch
import flashinfer.decode, flashinfer, neve
from flashinfer.quantization.nvfp4_quantization_utils import nvfp4_e4m3_max
from flashinfer.utils import FP4Tensor, has_flashinfer_jit_cache, round_up
from sgl_kernel.flash_attn import flash_attn_with_kvcache
from neve.bench.peers import installed_versions

assert flashinfer.decode.BatchDecodeWithPagedKVCacheWrapper is flashinfer.BatchDecodeWithPagedKVCacheWrapper
assert (nvfp4_e4m3_max(None), has_flashinfer_jit_cache(), round_up(5, 4)) == (448, True, 8)
assert torch.ops.sgl_kernel.rmsnorm.default
assert importlib.metadata.version("flashinfer_python") == flashinfer.__version__
assert "flash-attn" in importlib.metadata.packages_distributions()["flash_attn"]
assert "flashinfer-python" not in installed_versions()

assert not hasattr(flashinfer, "top_secret") and importlib.util.find_spec("flashinfer.comm") is None
with pytest.raises(AttributeError, match="neve does not provide flashinfer.decode.absent"):
    flashinfer.decode.absent
with pytest.raises(ModuleNotFoundError, match="neve does not provide flashinfer.comm"):
    import flashinfer.comm
with pytest.raises(ImportError, match="'absent' from 'neve.compat.sgl_kernel'"):
    from sgl_kernel import absent
assert not isinstance(torch.zeros(1), FP4Tensor)
with pytest.raises(neve.UnsupportedError, match="neve does not provide flashinfer.utils.FP4Tensor"):
    FP4Tensor(1, 2)
"""
    python(program, under_neve=True)


def test_run_passes_on_arguments_and_the_exit_status():
    run, program = [sys.executable, "-m", "neve", "run"], "import sys; print(sys.argv[1:]); sys.exit(7)"
    arguments = ["--help", "a b", "$HOME; `x`", "--"]
    finished = subprocess.run([*run, sys.executable, "-c", program, *arguments], text=True, capture_output=True)
    assert (finished.returncode, finished.stdout.strip()) == (7, str(arguments))
    assert subprocess.run([*run, "sh", "-c", "kill -PIPE $$"]).returncode == -signal.SIGPIPE
    absent = subprocess.run([*run, "--", "no-such-program"], text=True, capture_output=True)
    assert absent.returncode == 1 and "cannot run no-such-program: No such file" in absent.stderr


@pytest.mark.checkout
@pytest.mark.parametrize("peer", [*PEERS, "flash_attn_jax"])
def test_the_manual_lists_every_name(peer):
    manual = (Path(__file__).parents[2] / "docs/compat.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", manual))))
    if peer.endswith("jax"):
        pytest.importorskip("jax")
    adapter = importlib.import_module(f"neve.compat.{peer}")
    helpers = {"attend", "wrapper", "page_tables", "torch_ops", "march_2025"}
    below = pkgutil.walk_packages(getattr(adapter, "__path__", []), f"{adapter.__name__}.")
    modules = [adapter, *(importlib.import_module(x.name) for x in below if x.name.split(".")[-1] not in helpers)]
    names = {
        name
        for module in modules
        for name, value in vars(module).items()
        if (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__ == module.__name__
    }
    assert {name for name in names if not name.startswith("_")} - listed <= {"in_heads"}


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_transformers_takes_it_for_flash_attention():
    pytest.importorskip("transformers")
    program = """
import torch, transformers
from neve.runtime.operator import _prepare, forget_signatures
sizes = dict(hidden_size=256, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4, vocab_size=99)
config = transformers.MistralConfig(**sizes, num_key_value_heads=2, sliding_window=9, initializer_range=0.1)
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_config(config).to("cuda", torch.bfloat16)
ids, mask = torch.randint(99, (2, 40), device="cuda"), torch.ones(2, 40, dtype=torch.int64, device="cuda")
mask[1, :13] = 0

@torch.no_grad()
def logits(implementation, dtype, mask):
    model.to(dtype).set_attn_implementation(implementation)
    return model(ids, attention_mask=mask).logits.double()[mask.bool()]

for mask in (mask, torch.ones_like(mask)):
    exact = logits("eager", torch.float32, mask)
    bound = 2 * (logits("eager", torch.bfloat16, mask) - exact).abs().max()
    for name in ("flash_attention_2", "flash_attention_3"):
        forget_signatures()
        assert (logits(name, torch.bfloat16, mask) - exact).abs().max() <= bound
        assert _prepare.cache_info().currsize > 0
"""
    python(program, under_neve=True)


def test_a_python_that_lacks_neve_is_told_so():
    site = Path(neve.compat.__file__).with_name("site")
    program = f"import sys; sys.path.insert(0, {str(site)!r}); import flashinfer"
    failed = subprocess.run([sys.executable, "-I", "-S", "-c", program], capture_output=True, text=True)
    assert "runs under `neve run`, but its Python" in failed.stderr and "has no neve" in failed.stderr
