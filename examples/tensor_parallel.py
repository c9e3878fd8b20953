"""A feed-forward layer split over the ranks, checked against the whole layer.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor

import neve

TOKENS, WIDTH, HIDDEN = 16, 1024, 3360


def feed_forward(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return neve.linear(neve.activation(neve.linear(x, torch.cat([gate, up])), "silu", gated=True), down)


def main() -> None:
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    # NCCL needs a GPU for each rank.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    torch.manual_seed(0)
    shapes = (TOKENS, WIDTH), (TOKENS, WIDTH), (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN), (WIDTH,)
    drawn = (torch.randn(shape).bfloat16().to("cuda" if gpus else "cpu") for shape in shapes)
    x, residual, gate, up, down, norm_weight = drawn
    expected = neve.add_rms_norm_(feed_forward(x, gate, up, down), residual.clone(), norm_weight)

    with neve.Communicator(timeout=120) as communicator:
        # Each rank has some of the hidden features, and so a part of the sum over them.
        rank, ranks = communicator.rank, communicator.world_size
        own = gate.chunk(ranks)[rank], up.chunk(ranks)[rank], down.chunk(ranks, 1)[rank].contiguous()
        out = communicator.all_reduce_add_rms_norm_(feed_forward(x, *own), residual, norm_weight)

    difference = (out.float() - expected).norm() / expected.float().norm()
    if rank == 0:
        print(f"{ranks} ranks differ from the whole layer by {difference:.2%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
