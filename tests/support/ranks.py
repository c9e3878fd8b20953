"""Runs a function as the ranks of a gloo group, each in a process of its own. On a GPU they share the first."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# Forked from a process that has imported torch, but not started CUDA.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["neve.ops.comm.communicator", "pytest"])
_TIMEOUT = timedelta(seconds=120)


def run_ranks(function, ranks, *arguments, environment=None):
    with tempfile.TemporaryDirectory() as folder:
        shared = folder, ranks, function, arguments, os.environ | (environment or {})
        processes = [_CONTEXT.Process(target=_run_rank, args=(rank, *shared), daemon=True) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(240)
            process.kill()
        errors = "\n".join(f"{path.name}: {path.read_text()}" for path in sorted(Path(folder).glob("rank *")))
        assert [process.exitcode for process in processes] == [0] * ranks, errors


def _run_rank(rank, folder, ranks, function, arguments, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        store = dist.FileStore(f"{folder}/store", ranks)
        store.set_timeout(_TIMEOUT)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=_TIMEOUT)
        function(rank, ranks, *arguments)
    except BaseException:
        Path(folder, f"rank {rank}").write_text(traceback.format_exc())
        os._exit(1)
    # A collective that a peer never joined would hold up an orderly exit.
    os._exit(0)


def drawn(rank, shape, dtype=torch.bfloat16, seed=0):
    """What that rank holds, which every rank can work out."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(100 * seed + rank)).to(dtype)


def summed_in_order(parts):
    total = parts[0].to(torch.promote_types(parts[0].dtype, torch.float32))
    for part in parts[1:]:
        total = total + part
    return total.to(parts[0].dtype)
