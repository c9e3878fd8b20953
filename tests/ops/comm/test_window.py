"""The kernels with all ranks in one process, a stream each. Unlike processes, these really run at the same time."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from neve.ops.comm import messages
from neve.ops.comm.window import Window
from tests.support.memory import Embedded, assert_same_bits, poisoned
from tests.support.ranks import drawn, summed_in_order


@settings(deadline=None, database=None)
@given(st.integers(2, 8), st.integers(16, 2**30), st.floats(0, 1))
def test_any_message_within_the_limit_fits_the_inbox(ranks, max_bytes, share):
    size = max(int(max_bytes * share) // 16, 1) * 16
    chunk, part = messages.plan_reduction(size, None, ranks, max_bytes)
    blocks = -(-size // (16 * chunk))
    assert blocks <= 64 and part in (chunk, -(-chunk // ranks))
    assert blocks * ranks * part * 16 <= messages.inbox_bytes(max_bytes)
    chunk, blocks = messages.plan_exchange(piece := max(size // ranks, 1))
    assert blocks <= 64 and piece <= blocks * chunk <= messages.inbox_bytes(max_bytes) // ranks
    window = messages.window_bytes(max_bytes)
    assert (
        messages.window_bytes(max(messages.carried_bytes(window), 0)) <= window
        and messages.carried_bytes(window) > max_bytes - 600
    )


def team(ranks, timeout):
    memory = [
        Embedded(poisoned((1, messages.window_bytes(2 << 20)), torch.uint8, "cuda"), margin=256) for _ in range(ranks)
    ]
    return memory, [Window([own.view.data_ptr() for own in memory], rank, 2 << 20, timeout) for rank in range(ranks)]


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize("ranks", [2, 4])
def test_many_mixed_calls_in_flight(ranks, monkeypatch):
    """Every call has other data and another grid than the one before, and the ranks drift apart."""
    # Here the ranks share the SMs, and a late one cannot start while the others' blocks wait on all of them.
    sm_count = torch.cuda.get_device_properties().multi_processor_count
    monkeypatch.setattr(messages, "_MOST_BLOCKS", min(sm_count // ranks, 64))
    (memory, windows), streams = team(ranks, 5), [torch.cuda.Stream() for _ in range(ranks)]
    parts = [drawn(rank, (2**20,)).cuda() for rank in range(ranks)]
    total = summed_in_order(parts)
    calls = [
        slice(8 * i, 8 * i + 8 * (1 + i * 7919 % (120_000 // ranks if i % 3 == 0 else 120_000))) for i in range(400)
    ]
    outs = [[total[part].repeat(ranks if i % 3 == 0 else 1) * 0 for i, part in enumerate(calls)] for _ in range(ranks)]
    # A kernel's first launch waits for all others, so none may come while a rank spins.
    _alone, windows_of_one = team(1, 20)
    for window in windows_of_one:
        window.all_reduce(total[:8], outs[0][1][:8])
        window.exchange(total[:8], outs[0][1][:8], messages.Exchange((8,), None, 0, (0,), (8,)))
    torch.cuda._sleep(1), torch.cuda.synchronize()

    for i, part in enumerate(calls):
        for rank, (window, stream) in enumerate(zip(windows, streams, strict=True)):
            with torch.cuda.stream(stream):
                x, out = parts[rank][part], outs[rank][i]
                if (i + 3 * rank) % 7 == 0:
                    torch.cuda._sleep(2_000_000 if i < 7 else 50_000)
                gather = messages.Exchange(tuple(x.shape), None, 0, (0,) * ranks, (len(x),) * ranks)
                assert window.exchange(x, out, gather) if i % 3 == 0 else window.all_reduce(x, out)
    torch.cuda.synchronize()
    for window in windows:
        window.raise_failure()
    for i, part in enumerate(calls):
        expected = torch.cat([own[part] for own in parts]) if i % 3 == 0 else total[part]
        assert all(torch.equal(own[i], expected) for own in outs), i
    for own in memory:
        own.assert_guards_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("collective", ["sum", "norm", "gather"])
def test_a_rank_that_comes_after_the_others_gave_up_gets_whole_data_once(collective):
    """One after another, which also shows a sanitizer both ends of the kernels."""
    _memory, windows = team(3, 0.2)
    parts = [drawn(rank, (5, 520)) for rank in range(3)]

    def call(rank):
        x, out = parts[rank].cuda(), torch.zeros(15 if collective == "gather" else 5, 520, dtype=torch.bfloat16).cuda()
        residual = torch.zeros_like(parts[0]).cuda()
        if collective == "gather":
            windows[rank].exchange(x, out, messages.Exchange((5, 520), None, 0, (0,) * 3, (5,) * 3))
        elif collective == "norm":
            windows[rank].all_reduce_add_rms_norm_(x, residual, x[0], 1e-6, out)
        else:
            windows[rank].all_reduce(x, out)
        return out.cpu(), residual.cpu()

    assert call(0)[0].isnan().all() and call(1)[0].isnan().all()
    assert_same_bits(
        call(2)[collective == "norm"], torch.cat(parts) if collective == "gather" else summed_in_order(parts)
    )
    assert call(2)[0].isnan().all()
    for window, named in zip(windows, ("ranks 1, 2", "rank 2", "ranks 0, 1"), strict=True):
        with pytest.raises(TimeoutError, match=f"^{named} did not join"):
            window.raise_failure()
