"""The results of each collective. On the CPU they go through gloo; on a GPU the ranks take turns on it."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import neve
from neve.ops.comm.fallback import Fallback
from tests.support.accuracy import assert_within_bound
from tests.support.graphs import capture, no_host_sync
from tests.support.memory import Embedded, assert_same_bits, poisoned
from tests.support.ranks import drawn, run_ranks, summed_in_order

pytestmark = pytest.mark.no_memcheck
BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
TEAMS = [("cpu", 2), ("cpu", 3), *(pytest.param("cuda", ranks, marks=pytest.mark.gpu) for ranks in (2, 3, 4, 8))]


def connect(device, **options):
    """On a GPU nothing may fall back."""
    communicator = neve.Communicator(timeout=60, **options)
    if device == "cuda":
        assert communicator.fallback_reason is None
        mock.patch.object(Fallback, "_run", side_effect=AssertionError("the call fell back")).start()
    return communicator


def assert_is_sum(result, parts):
    if result.is_cuda:
        assert_same_bits(result, summed_in_order(parts))
    else:
        slack = len(parts) * 4 * torch.finfo(result.dtype).eps
        torch.testing.assert_close(result, summed_in_order(parts), atol=slack, rtol=slack)


def reductions(communicator, rank, ranks, device):
    largest = (8 << 20) if device == "cuda" else 9000
    for dtype, shape in (
        (BF16, ()), (BF16, (0, 5)), (FP16, (3, 333)), (FP32, (1025,)), (BF16, (16, 4096)), (FP16, (largest // 14 - 3,)),
        (FP32, (largest // 4,)),
    ):  # fmt: skip
        parts = [drawn(own, shape, dtype) for own in range(ranks)]
        assert_is_sum(communicator.all_reduce(x := parts[rank].to(device, copy=True)), parts)
        assert communicator.all_reduce(x, out=x) is x
        assert_is_sum(x, parts)
    # Only one rank's tensors are strided and unaligned, which must not change the way that the message takes.
    parts = [drawn(own, (5, 64)) for own in range(ranks)]
    x, out = (Embedded(own.to(device), margin=3) for own in (parts[rank], parts[0]))
    assert_is_sum(
        communicator.all_reduce(x.view, out=out.view) if rank else communicator.all_reduce(x.view.clone()), parts
    )
    out.assert_guards_intact()


def norms(communicator, rank, ranks, device):
    for dtype, weight_dtype, shape in (
        (BF16, BF16, (1, 4096)), (FP16, FP32, (2, 3, 520)), (FP32, FP32, (70, 36)), (BF16, BF16, (5, 1001)),
        (BF16, BF16, (0, 8)), *[(BF16, BF16, (300, 7168)), (BF16, BF16, (1, 2**20))] * (device == "cuda"),
    ):  # fmt: skip
        x, before = drawn(rank, shape, dtype).to(device), drawn(0, shape, dtype, 1).to(device)
        weight, residual = drawn(0, shape[-1:], weight_dtype, 2).to(device), Embedded(before)
        written = residual.view if rank else before.clone()
        out = communicator.all_reduce_add_rms_norm_(x, written, weight, eps=1e-3)
        total = communicator.all_reduce(x)
        assert_same_bits(written, total + before)
        residual.assert_guards_intact()

        def norm(own, weight=weight):
            return own * (own.square().mean(-1, keepdim=True) + 1e-3).rsqrt() * weight.to(own.dtype)

        assert_within_bound(out, norm(total.double() + before), norm((total + before).float()).to(dtype))
        if out.nbytes * ranks < 8 << 20:
            assert_same_bits(communicator.all_gather(out[None]), out.expand(ranks, *shape))


def exchanges(communicator, rank, ranks, device):
    uneven = [5, 0, 100, 1, 64, 9, 9, 33][:ranks]
    for dtype, tokens, width in ((BF16, uneven, 128), (FP8, uneven, 16), (FP8, None, 3), (BF16, None, 5)):
        counts = tokens or [4] * ranks
        whole = drawn(0, (2, sum(counts), 2 * ranks, width), dtype).to(device)
        own_tokens, own_heads = whole.split(counts, 1)[rank], whole.chunk(ranks, 2)[rank]
        assert_same_bits(communicator.all_to_all(own_tokens, scatter_dim=2, gather_dim=1, sizes=tokens), own_heads)
        assert_same_bits(communicator.all_to_all(own_heads, scatter_dim=1, gather_dim=-2, sizes=tokens), own_tokens)
        assert_same_bits(communicator.all_gather(own_tokens, dim=1, sizes=tokens), whole)
        out = Embedded(poisoned(whole.shape, dtype, device))
        assert_same_bits(communicator.all_gather(own_heads, dim=-2, out=out.view), whole)
        out.assert_guards_intact()
        heads_first = communicator.all_to_all(
            own_tokens.transpose(1, 2), scatter_dim=1, gather_dim=2, sizes=tokens, sizes_dim=2
        )
        assert_same_bits(heads_first, own_heads.transpose(1, 2))
    length = (8 << 20 if device == "cuda" else 800) // 8 // ranks
    whole = torch.arange(ranks * ranks * length, device=device).view(ranks, ranks, length)
    x = whole[rank : rank + 1].clone()
    communicator.all_to_all(x, scatter_dim=1, gather_dim=0, out=x.view(ranks, 1, length))
    assert_same_bits(x[0], whole[:, rank])
    assert communicator.all_gather(whole[:0], dim=1).shape == (0, ranks * ranks, length)


def every_collective(rank, ranks, device):
    with connect(device) as communicator:
        assert (communicator.rank, communicator.world_size) == (rank, ranks)
        for check in (reductions, norms, exchanges):
            check(communicator, rank, ranks, device)


@pytest.mark.parametrize(("device", "ranks"), TEAMS)
def test_results(device, ranks):
    run_ranks(every_collective, ranks, device)


def layer(communicator, x, residual, weight):
    normed = communicator.all_reduce_add_rms_norm_(communicator.all_reduce(x), residual, weight)
    return communicator.all_gather(communicator.all_to_all(normed, scatter_dim=1, gather_dim=0), dim=1), residual


def operands(rank, device, seed, tokens=48):
    shape = tokens, 4096
    return [own.to(device) for own in (drawn(rank, shape, seed=seed), drawn(9, shape, seed=seed), drawn(9, shape[1:]))]


def replayed(rank, ranks):
    with connect("cuda") as communicator:
        static = operands(rank, "cuda", 0)
        graph, results = capture(lambda: (*layer(communicator, *static), communicator.all_reduce(static[0])))
        for seed in range(1, 4):
            for old, new in zip(static, operands(rank, "cuda", seed), strict=True):
                old.copy_(new)
            eager = operands(rank, "cuda", seed)
            with no_host_sync():
                graph.replay()
                expected = layer(communicator, *eager)
            assert_same_bits(results[:2], expected)
            assert_is_sum(results[2], [operands(own, "cpu", seed)[0] for own in range(ranks)])


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 8])
def test_graphs_with_expandable_segments(ranks):
    run_ranks(replayed, ranks, environment={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


def compiled(rank, ranks, device):
    with connect(device) as communicator:
        function = torch.compile(
            layer, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
        )
        for tokens in (6, 10):
            with torch.compiler.set_stance("default" if tokens == 6 else "fail_on_recompile"):
                results = function(communicator, *operands(rank, device, 0, tokens))
            assert_same_bits(results, layer(communicator, *operands(rank, device, 0, tokens)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiles_once_for_every_size(device):
    run_ranks(compiled, 2, device)


def special_values(rank, ranks, rounds):
    specials = torch.tensor([-0.0, -(2.0**-133), torch.nan, torch.inf, 1.0]).to(BF16)
    pool = [drawn(own, (600_000,)) for own in range(ranks)]
    for own, part in enumerate(pool):
        part[:5], part[5:10] = specials, specials.roll(own)
    x, expected = pool[rank].cuda(), summed_in_order(pool).cuda()
    assert expected[0].signbit() and expected[1] == -ranks * 2.0**-133
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    with connect("cuda") as communicator:
        for turn in range(rounds):
            if rank == 1 and turn % 25 == 0:
                time.sleep(0.03)
            first = turn % 3 * 8
            part = slice(first, first + 1 + turn * 7919 % (500_000 if turn % 4 else 500))
            ours, theirs = communicator.all_reduce(x[part]), expected[part]
            wrong += ((ours.view(torch.int16) != theirs.view(torch.int16)) & ~(ours.isnan() & theirs.isnan())).sum()
        last = communicator.all_reduce(x[:16])
        assert_same_bits(communicator.all_gather(last), last.repeat(ranks))
    assert wrong == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "rounds"), [(2, 1000), (8, 60)])
def test_special_values_over_many_rounds_with_one_rank_late(ranks, rounds):
    run_ranks(special_values, ranks, rounds)


def past_the_kernels(rank, ranks):
    with neve.Communicator(max_bytes=4096, timeout=60) as communicator:
        assert communicator.fallback_reason is None
        for size, dtype in ((2048, BF16), (2049, BF16), (7, torch.float64), (7, torch.int32)):
            for device in ("cuda", "cpu"):
                x = torch.full((size,), rank + 1, dtype=dtype, device=device)
                assert (communicator.all_reduce(x) == 3).all()
                assert communicator.all_gather(x).tolist() == [1] * size + [2] * size


@pytest.mark.gpu
def test_large_messages_other_types_and_cpu_tensors_go_through_the_group():
    run_ranks(past_the_kernels, 2)


def in_subgroups(rank, ranks, device):
    groups = [dist.new_group(members) for members in ([0, 2], [1])]
    with pytest.raises(TypeError, match="group must be a process group that this rank is in"):
        neve.Communicator(groups[1 - rank % 2])
    x = torch.full((8,), rank + 1.0, device=device)
    for _ in range(2):
        with neve.Communicator(groups[rank % 2], timeout=60) as own, neve.Communicator(timeout=60) as world:
            assert (own.all_reduce(x)[0], world.all_reduce(x)[0]) == (2 if rank == 1 else 4, 6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_subgroups_and_several_communicators(device):
    run_ranks(in_subgroups, 3, device)
