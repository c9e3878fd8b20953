"""The peers' collectives, called as their engines call them."""

import pytest
import torch
import torch.distributed as dist

from neve.compat import ltx_kernels, sgl_kernel
from neve.ops.comm import peer_memory
from tests.support.graphs import capture
from tests.support.memory import assert_same_bits
from tests.support.ranks import drawn, run_ranks, summed_in_order

pytestmark = pytest.mark.no_memcheck


def ltx(rank, ranks, device):
    with pytest.raises(ValueError, match="the group's are"):
        ltx_kernels.All2All(rank, 4, 40, 512, 132, torch.bfloat16)
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        exchange = ltx_kernels.All2All(rank, ranks, 40, 512, 132, dtype, timeout_seconds=60)
        exchange.set_rank_tokens(tokens := [40, 23])
        whole = drawn(0, (1, 63, 4, 128), dtype).to(device)
        own = whole.split(tokens, 1)[rank].contiguous()
        heads = exchange.send_recv_heads(own)
        assert_same_bits(heads, whole[:, :, 2 * rank : 2 * rank + 2])
        assert_same_bits([exchange.gather_heads(heads, copy_out=True), exchange.allgather(own)], [own, whole])
        exchange.destroy()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ltx_all2all(device):
    run_ranks(ltx, 2, device)


def shared_buffers(rank, ranks, size):
    own, handles = peer_memory.allocate(size), [None] * ranks
    dist.all_gather_object(handles, peer_memory.export(own))
    return [own if peer == rank else peer_memory.attach(handle) for peer, handle in enumerate(handles)]


def sgl(rank, ranks):
    rank_data, ops = torch.empty(8, device="cuda"), torch.ops.sgl_kernel
    early, later = (shared_buffers(rank, ranks, size) for size in (8 << 20, ops.meta_size() + (8 << 20)))
    for make in (
        lambda: sgl_kernel.init_custom_ar(later, rank_data, rank, True),
        lambda: ops.init_custom_ar(later, rank_data, rank, True),
        lambda: sgl_kernel.init_custom_reduce(rank, ranks, rank_data, early, [], [], []),
        lambda: ops.init_custom_ar(rank, ranks, rank_data, early, [], [], []),
    ):
        handle = make()
        ops.register_buffer(handle, early)
        for size in (512, 4 << 20):
            parts = [drawn(own, (size,), seed=handle) for own in range(ranks)]
            x, out = parts[rank].cuda(), parts[0].cuda()
            ops.all_reduce(handle, x, out, early[rank], 8 << 20)
            assert_same_bits(out, summed_in_order(parts))
        graph, _ = capture(lambda handle=handle, x=x, out=out: sgl_kernel.all_reduce(handle, x, out, 0, 0))
        ops.register_graph_buffers(handle, *([own] * ranks for own in ops.get_graph_buffer_ipc_meta(handle)))
        x.fill_(rank + 1), graph.replay()
        assert (out == ranks * (ranks + 1) / 2).all()
        ops.dispose(handle)
        dist.barrier()
    with pytest.raises(ValueError, match="has been disposed of"):
        sgl_kernel.custom_reduce(handle, x, out)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 4])
def test_sgl_all_reduce_in_both_generations(ranks):
    run_ranks(sgl, ranks)
