"""Times the collectives beside NCCL: `torchrun --nproc-per-node 8 -m neve.bench.collectives`.

Where ranks share a GPU there is no NCCL, and the times are those of processes that take turns.
"""

import functools
import os
from collections.abc import Iterator

import click
import torch
import torch.distributed as dist
from torch import Tensor

import neve
from neve.bench.timing import Call, Timer

_WIDTH, _HEAD_DIM = 8192, 128


def _nccl_sum(x: Tensor) -> Tensor:
    dist.all_reduce(x)
    return x


def _nccl_gather(x: Tensor) -> Tensor:
    dist.all_gather_into_tensor(out := x.new_empty(dist.get_world_size() * len(x), *x.shape[1:]), x)
    return out


def _nccl_tokens_to_heads(x: Tensor) -> Tensor:
    by_rank = x.unflatten(1, (dist.get_world_size(), -1)).transpose(0, 1).contiguous()
    dist.all_to_all_single(out := torch.empty_like(by_rank), by_rank)
    return out.flatten(0, 1)


def _calls(communicator: neve.Communicator, tokens: int) -> Iterator[tuple[str, Call, Call]]:
    """Each collective's name, neve's call and NCCL's. Sums are in place, and so of zeros."""
    x, residual = torch.zeros(2, tokens, _WIDTH, dtype=torch.bfloat16, device="cuda")
    weight, ranks = x.new_ones(_WIDTH), communicator.world_size
    heads = x.new_ones(tokens, _WIDTH // _HEAD_DIM // ranks * ranks, _HEAD_DIM)
    share = x.new_ones(tokens, _WIDTH // ranks)
    yield "all_reduce", lambda: communicator.all_reduce(x, out=x), lambda: _nccl_sum(x)
    yield (
        "all_reduce_add_rms_norm_",
        lambda: communicator.all_reduce_add_rms_norm_(x, residual, weight),
        lambda: neve.add_rms_norm_(_nccl_sum(x), residual, weight),
    )
    yield "all_gather", lambda: communicator.all_gather(share), lambda: _nccl_gather(share)
    to_heads = functools.partial(communicator.all_to_all, heads, scatter_dim=1, gather_dim=0)
    yield "all_to_all", to_heads, lambda: _nccl_tokens_to_heads(heads)


def _slowest_rank(call: Call) -> float:
    timer = Timer([call])
    dist.barrier()
    dist.all_reduce(time := torch.tensor(timer.microseconds(0.02), device="cuda"), dist.ReduceOp.MAX)
    return time.item()


@click.command()
@click.argument("tokens", nargs=-1, type=click.IntRange(1, 2**16))
def main(tokens: tuple[int, ...]) -> None:
    """Time each collective on so many TOKENS of 8,192 values in bfloat16."""
    if "LOCAL_RANK" not in os.environ or not (gpus := torch.cuda.device_count()):
        raise click.ClickException("this needs a GPU, and torchrun with --nproc-per-node from 2 to 8")
    tokens, has_nccl = tokens or (1, 4, 16, 64, 256, 512, 4096), gpus >= int(os.environ["LOCAL_WORLD_SIZE"])
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if has_nccl else "gloo")
    lines = ["| Collective | Tokens | neve, µs | NCCL | Ratio |", "| --- | --: | --: | --: | --: |"]
    with neve.Communicator(max_bytes=max(tokens) * _WIDTH * 2, timeout=300) as communicator:
        if communicator.fallback_reason:
            raise click.ClickException(f"neve's kernels cannot run: {communicator.fallback_reason}")
        for count in tokens:
            for name, ours, theirs in _calls(communicator, count):
                slowest = _slowest_rank(ours)
                beside = f"{(nccl := _slowest_rank(theirs)):.1f} | {nccl / slowest:.2f}" if has_nccl else " | "
                lines.append(f"| {name} | {count} | {slowest:.1f} | {beside} |")
    if dist.get_rank() == 0:
        click.echo(
            f"{dist.get_world_size()} ranks on {min(gpus, dist.get_world_size())} x {torch.cuda.get_device_name()}\n"
        )
        click.echo("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
