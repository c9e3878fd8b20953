"""What 0.1.0 promised: its manual's examples still run, and what it stored still opens."""

import io
import os
import subprocess
import sys
import tarfile

import pytest
import torch

import neve
from neve.build.manifest import read_manifest
from tests.support.manual import ROOT, blocks
from tests.support.memory import assert_same_bits

pytestmark = pytest.mark.checkout

COMMIT = "31ab32e"
PAGES = ["attention", "collectives", "experts", "jax", "linear", "quantization", "rows", "sampling", "training"]
LAYERS = [
    *({"format": name} for name in ("fp8", "fp8_e5m2", "int8", "int4", "fp6", "nvfp4", "mxfp4", "mxfp8")),
    {"format": "int4", "block": (1, 32)},
    {"format": "fp8", "block": (128, 128), "activations": "fp8", "activation_block": (1, 128)},
    {"format": "fp8", "block": (-1, -1), "activations": "fp8", "activation_scale": 0.02},
    {"format": "int8", "activations": "int8"},
    {"format": "nvfp4", "activations": "nvfp4"},
]
STORE = f"""
import copy, sys, torch, neve

torch.manual_seed(0)
x, stored = torch.randn(5, 256).bfloat16(), []
for options in {LAYERS!r}:
    linear = torch.nn.Linear(256, 160, dtype=torch.bfloat16).requires_grad_(False)
    layer = neve.nn.QuantizedLinear.from_linear(linear, **options)
    names = "data", "scale", "global_scale", "format", "block", "scale_layout", "packing"
    weight = {{name: copy.deepcopy(getattr(layer.weight, name)) for name in names}}
    stored.append((layer.state_dict(), weight, neve.dequantize(layer.weight, dtype=torch.float32), layer(x)))
torch.save((neve.__version__, x, stored), sys.argv[1])
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder := tmp_path_factory.mktemp("release"), filter="data")
    return folder


def run_released(release, *arguments):
    environment = os.environ | {"PYTHONPATH": str(release / "src"), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, *arguments], cwd=release, env=environment, check=True)


@pytest.fixture(scope="module")
def stored(release):
    run_released(release, "-c", STORE, release / "stored.pt")
    version, x, layers = torch.load(release / "stored.pt")
    assert version == "0.1.0"
    return x, layers


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{page}.md" for page in PAGES)])
def test_its_examples_pass_their_own_checks(release, page):
    if page == "docs/jax.md":
        pytest.importorskip("jax")
    examples, names = blocks(release / page, "python"), {}
    assert examples
    for example in examples:
        exec(example, names)


@pytest.mark.parametrize("index", range(len(LAYERS)), ids=lambda index: "-".join(map(str, LAYERS[index].values())))
def test_its_layers_and_packed_weights_open(device, stored, index):
    x, (state, fields, values, result) = stored[0], stored[1][index]
    opened = neve.nn.QuantizedLinear.from_state_dict(state)
    loaded = neve.nn.QuantizedLinear.from_linear(torch.nn.Linear(256, 160, dtype=torch.bfloat16), **LAYERS[index])
    loaded.load_state_dict(state)
    for weight in (neve.Quantized(**fields), opened.weight, loaded.weight):
        assert_same_bits(neve.dequantize(weight.to(device), dtype=torch.float32).cpu(), values)
    for layer in (opened, loaded):
        # A GPU sums in another order, and rounds dequantised weights to bfloat16.
        error = 0 if device == "cpu" else 2**-6
        torch.testing.assert_close(layer.to(device)(x.to(device)).cpu(), result, atol=error, rtol=error)


@pytest.mark.nvcc
def test_its_bundle_opens_and_its_example_kernel_builds(release, tmp_path):
    example, bundle = release / "examples/custom_kernel", tmp_path / "bundle"
    options = "--kernels", example / "kernels.py", "--only", "*float32]", "--arch", "9.0", "--out", bundle
    run_released(release, "-m", "neve", "build", *options)
    (entry,) = read_manifest(bundle)
    assert (entry.variant, entry.neve) == ("softsign[dtype=float32]", "0.1.0")

    # It includes headers of neve's that have changed, so it is reported and compiled again.
    environment = os.environ | {"NEVE_BUNDLE_PATH": str(bundle), "NEVE_ARCHS": "9.0", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run([sys.executable, example / "run.py"], env=environment, capture_output=True, text=True)
    assert run.returncode == 0 and "softsign is loaded" in run.stdout and "is stale" in run.stderr, run.stderr
