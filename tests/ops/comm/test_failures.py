"""Peers that are missing, dead or at odds, memory that cannot be shared, and bad arguments."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import neve
from neve.ops.comm import connection, peer_memory
from tests.support.graphs import assert_can_be_dropped_during_a_capture, capture
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.no_memcheck
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def without_the_last(rank, ranks, device, dies):
    communicator, store = neve.Communicator(timeout=60), dist.group.WORLD.get_group_store()
    x = torch.ones(4096, 256, device=device)
    codes, residual = x[:9].to(torch.float8_e4m3fn), x.clone()
    assert communicator.all_reduce(x)[0, 0] == ranks and len(communicator.all_gather(codes)) == 9 * ranks
    communicator.timeout = 2
    if rank == 2:
        if not dies:
            store.wait(["done 0", "done 1"])
        return
    named = pytest.raises(TimeoutError, match=r"^rank 2 did not join a collective within 2 s")
    if device == "cuda":
        time.sleep(dies)
        start = time.monotonic()
        results = communicator.all_reduce(x), communicator.all_gather(codes)
        results = *results, communicator.all_reduce_add_rms_norm_(x, residual, x[0])
        assert all(own.float().isnan().all() for own in results) and (residual == 1).all()
        assert time.monotonic() - start < 5.9
    for call in (lambda: communicator.all_reduce(x), communicator.check, communicator.close):
        with named:
            call()
    communicator.close()
    store.set(f"done {rank}", "")


@on_both
@pytest.mark.parametrize("dies", [False, True])
def test_a_missing_peer_is_named(device, dies):
    run_ranks(without_the_last, 3, device, dies)


def replaying_alone(rank, ranks):
    communicator, store = neve.Communicator(), dist.group.WORLD.get_group_store()
    assert communicator.timeout == 600
    communicator.timeout, x = 1, torch.ones(64, device="cuda")
    graph, result = capture(lambda: communicator.all_reduce(x))
    if rank == 1:
        store.wait(["done"])
        return
    with pytest.raises(RuntimeError, match="device-side assert"):
        graph.replay(), result.tolist()
    for call in (communicator.check, communicator.close):
        with pytest.raises(TimeoutError, match="rank 1 did not join"):
            call()
    store.set("done", "")


@pytest.mark.gpu
def test_a_failure_in_a_graph_reaches_whoever_reads_a_result():
    run_ranks(replaying_alone, 2)


def alone_at_the_start(rank, ranks):
    dist.barrier()
    if rank == 0:
        with pytest.raises(TimeoutError, match="ranks 1, 2 did not make its communicator"):
            dist.group.WORLD.get_group_store().set_timeout(dist.default_pg_timeout / 1800)
            neve.Communicator()


def test_a_peer_that_never_connects_is_named():
    run_ranks(alone_at_the_start, 3)


def at_odds(rank, ranks):
    communicator = neve.Communicator(timeout=2)
    assert communicator.all_reduce(torch.ones(64 * (rank + 1), device="cuda")).isnan().all()
    with pytest.raises(RuntimeError, match=f"rank {1 - rank} made another call than rank {rank}"):
        communicator.close()


@pytest.mark.gpu
def test_ranks_that_make_different_calls_are_told():
    run_ranks(at_odds, 2)


def obstructed(rank, ranks, device, target, reason):
    """On the CPU the driver is a mock, which must be left with nothing."""
    if device == "cpu":
        mock.patch.object(torch.cuda, "is_available", return_value=True).start()
        mock.patch.object(torch.cuda, "device").start()
        mock.patch.multiple(connection, load_kernels=mock.DEFAULT, Window=mock.DEFAULT).start()
        driver = mock.patch.object(connection, "peer_memory").start()
        driver.export.return_value = "handle"
    if rank == 1 and target == "host_id":
        mock.patch.object(connection, target, return_value="another").start()
    elif rank == 1:
        mock.patch.object(connection.peer_memory, target, side_effect=RuntimeError("no access")).start()
    with pytest.warns(UserWarning, match="go through torch.distributed"):
        communicator = neve.Communicator(timeout=60)
    with communicator:
        assert communicator.fallback_reason == reason
        assert communicator.all_reduce(torch.ones(8, device=device)).tolist() == [2] * 8
    if device == "cpu":
        assert driver.free.call_count == driver.allocate.call_count
        assert rank == 1 or driver.detach.call_count == driver.attach.call_count


@on_both
@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("export", "rank 1 could not share its memory: no access"),
        ("attach", "rank 1 could not map its peers' memory: no access"),
        ("host_id", "the ranks are on several hosts"),
    ],
)
def test_an_obstacle_on_one_rank_makes_all_fall_back(device, target, reason):
    run_ranks(obstructed, 2, device, target, reason)


def closing(rank, ranks):
    owners = [neve.Communicator(timeout=60)]
    dropped = owners[0]._connection._own
    assert_can_be_dropped_during_a_capture(owners)
    with neve.Communicator(timeout=60) as communicator:
        closed = communicator._connection._own
        assert peer_memory.bytes_from(closed) > 16 << 20
    for address in (dropped, closed):
        with pytest.raises(RuntimeError, match="cuMemGetAddressRange"):
            peer_memory.bytes_from(address)


@pytest.mark.gpu
def test_closing_frees_its_memory_and_the_next_frees_that_of_a_dropped_one():
    run_ranks(closing, 2)


def bad_arguments(rank, ranks):
    for error, match, options in (
        (ValueError, "max_bytes must be at least 1", {"max_bytes": 0}),
        (ValueError, "max_bytes must be at most", {"max_bytes": 2**31}),
        (ValueError, "timeout must be finite", {"timeout": float("inf")}),
        (ValueError, r"the same on every rank, not \[1, 2\]", {"max_bytes": 1 + rank}),
    ):
        with pytest.raises(error, match=match):
            neve.Communicator(**options)
    own, x = neve.Communicator(), torch.ones(4, 3)
    for error, match, call in (
        (TypeError, "x must be a tensor", lambda: own.all_reduce([1])),
        (TypeError, "x must be bfloat16 or", lambda: own.all_reduce(x.to(torch.float8_e4m3fn))),
        (ValueError, "out must have shape", lambda: own.all_reduce(x, out=x[:2])),
        (ValueError, "out is written", lambda: own.all_reduce(x, out=x[:1].expand(4, 3))),
        (neve.UnsupportedError, "x requires a gradient", lambda: own.all_reduce(x.clone().requires_grad_())),
        (ValueError, "weight must have shape", lambda: own.all_reduce_add_rms_norm_(x, x, x)),
        (ValueError, "dim is 2, but x has 2 dimensions", lambda: own.all_gather(x, dim=2)),
        (TypeError, "sizes must be a list of integers", lambda: own.all_gather(x, sizes=4)),
        (ValueError, "for each of 2 ranks", lambda: own.all_gather(x, sizes=[4])),
        (ValueError, f"sizes gives rank {rank} 5", lambda: own.all_gather(x, sizes=[5, 5])),
        (ValueError, "must differ", lambda: own.all_to_all(x, scatter_dim=1, gather_dim=-1)),
        (ValueError, "does not divide among 2 ranks", lambda: own.all_to_all(x, scatter_dim=1, gather_dim=0)),
        (ValueError, "sizes add up to 3", lambda: own.all_to_all(x, scatter_dim=0, gather_dim=1, sizes=[1, 2])),
    ):
        with pytest.raises(error, match=match):
            call()
    assert own.all_gather(x.to("meta")).shape == (8, 3) and (own.all_reduce(x) == 2).all()
    own.close()
    with pytest.raises(RuntimeError, match="the communicator is closed"):
        own.all_reduce(x)


def test_bad_arguments_are_named_and_leave_it_usable():
    run_ranks(bad_arguments, 2)
    with pytest.raises(RuntimeError, match="needs a process group"):
        neve.Communicator()
