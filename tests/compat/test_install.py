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

PEERS = [
    "deep_gemm",
    "flash_attn",
    "flash_attn_3",
    "flash_attn_interface",
    "flashinfer",
    "ltx_kernels",
    "sgl_fa3",
    "sgl_kernel",
]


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
with pytest.raises(ImportError, match="neve does not provide sgl_kernel.absent"):
    from sgl_kernel import absent
assert not isinstance(torch.zeros(1), FP4Tensor)
with pytest.raises(neve.UnsupportedError, match="neve does not provide flashinfer.utils.FP4Tensor"):
    FP4Tensor(1, 2)

# Another engine would take SGLang's import-only names for kernels.
assert not hasattr(flashinfer, "shuffle_matrix_a") and importlib.util.find_spec("flashinfer.fused_moe") is None
import sys, types
sys.modules["sglang"] = types.ModuleType("sglang")
from flashinfer.fused_moe.core import get_w2_permute_indices_with_cache
from flashinfer import comm, shuffle_matrix_a
assert not hasattr(comm, "allreduce_fusion")
with pytest.raises(neve.UnsupportedError, match="neve does not provide flashinfer.shuffle_matrix_a"):
    shuffle_matrix_a(1)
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


def test_run_counts_the_calls_of_every_process_even_one_that_was_killed():
    program = """
import os, signal, torch, flashinfer
torch.set_num_threads(1)
flashinfer.rmsnorm(x := torch.ones(2, 8), x[0])
if os.fork() == 0:
    for _ in range(3):
        flashinfer.silu_and_mul(x)
    os.kill(os.getpid(), signal.SIGKILL)
os.wait()
"""
    assert python(program, under_neve=True).stderr.endswith("not counting replays of CUDA graphs: 4\n")
    assert "warning: no call reached neve" in python("pass", under_neve=True).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_to_run_reaches_the_program(number):
    program = """
import signal, sys, time
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: sys.exit(number))
print("ready", flush=True)
time.sleep(100)
print("outlived")
"""
    command = [sys.executable, "-m", "neve", "run", sys.executable, "-c", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        assert process.stdout.read() == ""
        assert process.wait() == (-number if number == signal.SIGKILL else number)


@pytest.mark.checkout
@pytest.mark.parametrize("peer", [*PEERS, "flash_attn_jax", "fla", "causal_conv1d", "mamba_ssm"])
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
