"""The back ends against diffusers' native one, alone and in context parallelism."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import neve
from tests.support.decoding import counted_operators
from tests.support.ranks import run_ranks

diffusers = pytest.importorskip("diffusers", minversion="0.44")

from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn  # noqa: E402

from tests.diffusers.models import arguments_for, build, error, run  # noqa: E402

pytestmark = pytest.mark.no_memcheck
OPTIONS = {
    "plain": lambda: {},
    "causal": lambda: {"is_causal": True, "scale": 0.05},
    "padding": lambda: {"attn_mask": torch.arange(70) < torch.tensor([[70], [33]])},
    "bool": lambda: {"attn_mask": torch.rand(2, 1, 50, 70) < 0.7},
    "of every head": lambda: {"attn_mask": torch.rand(50, 70) < 0.7},
    "bias": lambda: {"attn_mask": torch.randn(1, 4, 70, 50).mT},
}


def draw(device, head_dim=64):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return [torch.randn(2, tokens, 4, head_dim).to(device, dtype) for tokens in (50, 70, 70)]


@pytest.fixture(autouse=True)
def registered():
    neve.diffusers.register()


@pytest.mark.parametrize("name", OPTIONS)
def test_it_matches_the_native_back_end(name, device):
    operands = draw(device)
    options = {key: x.to(device) if torch.is_tensor(x) else x for key, x in OPTIONS[name]().items()}
    with attention_backend("neve"), counted_operators() as operators:
        found = dispatch_attention_fn(*operands, **options)
    expected = dispatch_attention_fn(
        *(x.cpu().float() for x in operands),
        **{key: x.cpu() if torch.is_tensor(x) else x for key, x in options.items()},
    )
    assert operators["attention"] == 1 and error(found.cpu().float(), expected) < (4e-3 if device == "cuda" else 1e-5)


def test_the_lse(device):
    q, k, v = draw(device)
    _, lse = dispatch_attention_fn(q, k, v, backend="neve", attention_kwargs={"return_lse": True})
    torch.testing.assert_close(lse, (torch.einsum("bqhd,bkhd->bqhk", q.float(), k.float()) / 8).logsumexp(-1))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "head_dim"), [(torch.float32, 64), (torch.bfloat16, 20), (torch.bfloat16, 1024)])
def test_what_the_kernels_do_not_take_goes_to_torch(dtype, head_dim):
    operands = [x.to(dtype) for x in draw("cuda", head_dim)]
    assert torch.equal(dispatch_attention_fn(*operands, backend="neve"), dispatch_attention_fn(*operands))


def test_a_model_takes_it_by_name():
    arguments = arguments_for("flux", model := build("flux"))
    with torch.no_grad(), counted_operators() as operators:
        expected = run(model, arguments)
        with attention_backend("native"):  # The next call changes diffusers' default too, which this puts back.
            model.set_attention_backend("neve")
            assert error(run(model, arguments), expected) < 1e-5
    assert operators == {"attention": 4}


def _attend_in_parallel(rank, ranks, kind):
    neve.diffusers.register()
    torch.manual_seed(0)
    config = diffusers.ContextParallelConfig(**{f"{kind}_degree": ranks})
    sizes = config.ring_degree, config.ulysses_degree
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", sizes, mesh_dim_names=("ring", "ulysses"))
    (parallel := diffusers.ParallelConfig(config)).setup(rank, ranks, torch.device("cpu"), mesh=mesh)
    *whole, weights = (torch.randn(2, 32, 4, 64, requires_grad=True) for _ in range(4))
    own = [x.detach().chunk(ranks, 1)[rank].contiguous().requires_grad_() for x in whole]
    found, expected = (
        dispatch_attention_fn(*own, backend="neve", parallel_config=parallel),
        dispatch_attention_fn(*whole),
    )
    ours = found, *torch.autograd.grad(found, own, weights.chunk(ranks, 1)[rank])
    theirs = expected, *torch.autograd.grad(expected, whole, weights)
    torch.testing.assert_close(ours, tuple(x.chunk(ranks, 1)[rank] for x in theirs))
    if kind == "ring":
        with pytest.raises(neve.UnsupportedError, match="use ulysses_degree"):
            dispatch_attention_fn(*own, torch.rand(2, 16) < 0.5, backend="neve", parallel_config=parallel)


@pytest.mark.parametrize("kind", ["ring", "ulysses"])
def test_context_parallelism(kind):
    run_ranks(_attend_in_parallel, 2, kind)


def test_the_turns_of_a_ring_through_flash_attn(device):
    from neve.compat.flash_attn import flash_attn_interface as flash

    q, k, v = operands = draw(device)
    options, d_out = (0.0, 0.125, False, -1, -1, 0.0, None), torch.randn_like(q)
    out, lse, *_ = flash._wrapped_flash_attn_forward(q, k, v, *options, False)
    turns = [[torch.empty_like(x) for x in (q, k[:, :35], v[:, :35])] for _ in range(2)]
    for keys, values, gradients in zip(k.chunk(2, 1), v.chunk(2, 1), turns, strict=True):
        flash._wrapped_flash_attn_backward(d_out, q, keys, values, out, lse, *gradients, *options, False)
    (dq, dk, dv), wide = zip(*turns, strict=True), [x.float().requires_grad_() for x in operands]
    expected = torch.autograd.grad(dispatch_attention_fn(*wide), wide, d_out.float())
    for found, own in zip((sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)), expected, strict=True):
        assert error(found.float(), own) < (6e-3 if device == "cuda" else 1e-5)


_FLASH_BACK_ENDS = """
import sys, torch
from tests.diffusers.models import arguments_for, build, error, run
from tests.support.decoding import counted_operators

torch.set_grad_enabled(False)
arguments = arguments_for("flux", model := build("flux", sys.argv[1], torch.bfloat16))
expected = run(model, arguments)
# diffusers wraps the last in an operator for CUDA alone.
for name in ["flash", "flash_varlen", "_flash_varlen_3", *["_flash_3"] * (sys.argv[1] == "cuda")]:
    model.set_attention_backend(name)
    with counted_operators() as operators:
        assert error(run(model, arguments), expected) < 0.01, name
    assert operators.total() == 4, name
"""


def test_the_flash_back_ends_work_under_neve_run(device):
    command = [sys.executable, "-m", "neve", "run", sys.executable, "-c", _FLASH_BACK_ENDS, device]
    finished = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert finished.returncode == 0, finished.stderr
