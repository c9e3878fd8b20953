"""`neve demo`"""

import functools
from typing import TYPE_CHECKING

import click

from neve.bench.attention_cases import AttentionCase
from neve.build.arch import HOPPER
from neve.build.driver import DRIVER_REMEDY, current_gpu, has_gpu_without_driver, load_driver
from neve.build.target import choose_target
from neve.build.tiers import TURING_TIER
from neve.ops.attention.kernels import PAGED_ATTENTION

if TYPE_CHECKING:
    from neve.bench.attention import Inputs

_ON_GPU = AttentionCase("demo", [16384, *range(37, 8000, 257)])
_ON_CPU = AttentionCase("demo", [700, *range(1, 300, 43)])


@click.command()
def demo() -> None:
    """Build the attention kernel, decode a ragged batch, check it and time it."""
    import torch

    from neve.bench.attention import draw_inputs, neve_call
    from neve.bench.timing import Timer, input_sets, read_bandwidth

    on_gpu = torch.cuda.is_available()
    if not on_gpu and has_gpu_without_driver():
        raise click.ClickException(f"this machine has an NVIDIA GPU, but libcuda.so.1 was not found: {DRIVER_REMEDY}")
    target = choose_target(torch.cuda.get_device_capability() if on_gpu else HOPPER)
    dtype = "float16" if target.tier == TURING_TIER else "bfloat16"
    PAGED_ATTENTION.load_for(target, {"dtype": dtype, "cache_dtype": dtype, "head_dim": 128})
    click.echo(f"Kernel:  paged_attention for {target} is built and loaded")
    if on_gpu:
        click.echo(f"Ran:     that kernel, on {torch.cuda.get_device_name()}")
    else:
        reason = "NVIDIA's driver shows no GPU to this process" if load_driver() else "there is no GPU"
        if current_gpu():
            reason = f"torch {torch.__version__} cannot use this machine's GPU"
        click.echo(f"Ran:     the PyTorch reference on the CPU, not the kernel: {reason}")

    case = _ON_GPU if on_gpu else _ON_CPU
    click.echo(
        f"Batch:   {len(case.kv_lens)} requests of {min(case.kv_lens)} to {max(case.kv_lens)} keys, "
        f"{case.heads}/{case.kv_heads} heads of {case.head_dim}, {dtype}, shuffled pages of {case.page_size}"
    )
    torch.manual_seed(0)
    draw = functools.partial(draw_inputs, case, "cuda" if on_gpu else "cpu", getattr(torch, dtype))
    _check(inputs := draw(), dtype)
    if on_gpu:
        sets = [inputs, *(draw() for _ in range(input_sets(case.bytes) - 1))]
        microseconds, ceiling = Timer(list(map(neve_call, sets))).microseconds(), read_bandwidth()
        rate = case.bytes / microseconds / 1e3
        click.echo(
            f"Speed:   {microseconds:.1f} us, {rate:.0f} GB/s, {rate / ceiling:.0%} of the {ceiling:.0f} GB/s "
            "measured for this card"
        )


def _check(inputs: "Inputs", dtype: str) -> None:
    """Holds each request to twice the error of torch's own attention in the same dtype."""
    import torch
    from torch.nn.functional import scaled_dot_product_attention

    from neve.bench.attention import neve_call

    errors = []
    for q, out, pages, length in zip(
        inputs.q, neve_call(inputs)(), inputs.page_table, inputs.case.kv_lens, strict=True
    ):
        k, v = inputs.pool[pages].permute(1, 3, 0, 2, 4).flatten(2, 3)[:, :, :length]
        grouped = q.unflatten(0, (len(k), -1))
        exact = scaled_dot_product_attention(grouped.double(), k.double(), v.double()).flatten(0, 1)
        error = (out - exact).abs().max()
        plain_error = (scaled_dot_product_attention(grouped, k, v).flatten(0, 1) - exact).abs().max()
        if not error <= 2 * plain_error + torch.finfo(out.dtype).eps / 2 * exact.abs().max():
            raise click.ClickException(f"the request of {length} keys is wrong by {error:.1e} against float64")
        errors.append((error.item(), plain_error.item()))
    ours, theirs = map(max, zip(*errors, strict=True))
    click.echo(f"Check:   passed; the largest error against float64 is {ours:.1e} (torch in {dtype}: {theirs:.1e})")
