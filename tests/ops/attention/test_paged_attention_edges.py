"""Empty, padded, poisoned, huge and shared inputs."""

import gc
import math

import pytest
import torch

import neve
from tests.support.batches import Batch, assert_unattended, attend, dense_attention, offsets
from tests.support.graphs import capture
from tests.support.late_indices import assert_indices_are_read_late
from tests.support.latent import LATENT_SCALE, latent_batch, mla
from tests.support.memory import Embedded, as_bytes, assert_same_bits, needs_gpu_memory, poisoned

pytestmark = [pytest.mark.curated, pytest.mark.usefixtures("both_kernels")]


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("kv_lens", [[7, 5, 0, 1], [0, 0, 0, 0]], ids=str)
def test_rows_without_keys_give_zero(device, kv_lens, batch_invariant):
    out, lse = Batch.random(device, kv_lens, [3, 0, 2, 1]).check(batch_invariant=batch_invariant)
    assert_unattended(out[3:5], lse[3:5])


@pytest.mark.parametrize("tokens", [0, 3])
def test_a_batch_of_no_requests(device, tokens):
    arguments = Batch.random(device, [5], [3]).paged()
    for name, size in {"q": tokens, "page_table": 0, "kv_lens": 0, "q_offsets": 1}.items():
        arguments[name] = arguments[name][:size]
    out, lse = attend(arguments)
    assert out.shape == (tokens, 8, 128)
    assert_unattended(out, lse)


def test_a_cache_of_no_pages(device):
    arguments = Batch.random(device, [5, 40]).paged()
    assert_unattended(*attend({**arguments, "k_cache": arguments["k_cache"][:0], "v_cache": arguments["v_cache"][:0]}))


def test_more_queries_than_keys_align_at_the_bottom_right(device):
    batch = Batch.random(device, [2], [5])
    out, lse = batch.check()
    assert_unattended(out[:3], lse[:3])
    assert_same_bits(out[3], batch.v[0][0].repeat_interleave(4, dim=0))


@pytest.mark.parametrize("window", [None, (20, 0)], ids=str)
@pytest.mark.parametrize("cache_dtype", [None, torch.float8_e4m3fn], ids=str)
def test_what_no_query_sees_may_be_nan(device, cache_dtype, window):
    batch = Batch.random(device, [1, 15, 17, 129, 129, 157], [1, 1, 1, 1, 3, 30], cache_dtype=cache_dtype)
    arguments = batch.paged(table_width=20)
    zeroed = dict(arguments)
    for name in ("k_cache", "v_cache"):
        cache = arguments[name]
        zeroed[name] = cache.float().nan_to_num().to(cache.dtype)
        if window:
            cache[arguments["page_table"][3:, :6].long()] = poisoned(cache.shape[1:], cache.dtype, device)
    assert_same_bits(batch.check(arguments, window=window), attend(zeroed, window=window))


@pytest.mark.parametrize("keys", [33, 4099])
@pytest.mark.parametrize(("q_value", "k_value"), [(64, -16), (256, -256), (2**20, -(2**20))])
@pytest.mark.parametrize("queries", [1, 20])
def test_hugely_negative_logits_are_not_taken_for_masked(device, queries, q_value, k_value, keys):
    batch = Batch.random(device, [keys], [queries])
    batch.q[0].fill_(q_value), batch.k[0].fill_(k_value)
    out, lse = attend(batch.paged(), causal=False)
    mean = batch.v[0].double().mean(0).repeat_interleave(4, dim=0)
    torch.testing.assert_close(out.double(), mean.expand_as(out), atol=1e-6, rtol=2**-8)
    torch.testing.assert_close(lse, torch.full_like(lse, q_value * k_value * 128**0.5 + math.log(keys)))


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_rows_that_no_request_owns_are_zeros(device, batch_invariant):
    batch = Batch.random(device, [40, 900, 0, 0], [2, 1, 0, 0])
    arguments = batch.paged(table_width=4096)
    arguments["q"] = poisoned((9, 8, 128), torch.bfloat16, device)
    arguments["q"][2:5] = torch.cat(batch.q)
    # Padded with zeros, as some engines do, and not with the last offset.
    arguments["q_offsets"] = torch.tensor([2, 4, 5, 0, 0], device=device)
    sinks = torch.ones(8, device=device)
    out, lse = attend(arguments, sinks=sinks, batch_invariant=batch_invariant)
    batch.assert_matches(out[2:5], lse[2:5], sinks=sinks)
    for rows in (slice(0, 2), slice(5, 9)):
        assert_unattended(out[rows], lse[rows])


@pytest.mark.parametrize("page", [-1, -(2**31), 99, 2**31 - 1, 2**32 + 1])
def test_a_page_out_of_range_is_masked(device, page):
    batch = Batch.random(device, [200, 10, 50], [1, 1, 20])
    arguments = batch.paged(pages=99)
    arguments["page_table"] = arguments["page_table"].long()
    present = [torch.ones(len(k), dtype=torch.bool, device=device) for k in batch.k]
    for request, index in ((0, 0), (0, 5), (1, 0), (2, 2)):
        arguments["page_table"][request, index] = page
        present[request][16 * index : 16 * index + 16] = False
    batch.assert_matches(*attend(arguments), masks=present)


@pytest.mark.parametrize("flat", [False, True])
def test_lengths_and_offsets_are_clamped(device, flat):
    batch = Batch.random(device, [32, 0, 32], [2, 1, 3])
    arguments = batch.paged(flat=flat)
    arguments["kv_lens"] = torch.tensor([2**40, -5, 33], device=device)
    arguments["q_offsets"] = torch.tensor([-7, 2, 3, 2**33], device=device)
    if flat:
        arguments["page_offsets"] = torch.tensor([-1, 2, 2, 2**35], device=device)
    batch.check(arguments)


def test_views_of_fused_buffers(device):
    batch = Batch.random(device, [5], [5])
    packed = batch.paged()
    q, k, v = torch.cat([batch.q[0], batch.k[0], batch.v[0]], dim=1).split([8, 2, 2], dim=1)
    k_cache, v_cache = poisoned((3, 2, 16, 2, 128), q.dtype, device).unbind(1)
    neve.append_kv_(k_cache, v_cache, k, v, packed["page_table"][0, 0] * 16 + torch.arange(5, device=device))
    assert_same_bits(attend({**packed, "q": q, "k_cache": k_cache, "v_cache": v_cache}), batch.check(packed))


def test_queries_and_output_at_odd_addresses(device):
    batch = Batch.random(device, [70, 9], [1, 3])
    arguments = batch.paged()
    q, out = (Embedded(arguments["q"], margin=3) for _ in range(2))
    neve.paged_attention(**{**arguments, "q": q.view}, out=out.view)
    assert_same_bits(out.view, batch.check(arguments)[0])
    out.assert_guards_intact()


def test_requests_may_share_pages(device):
    batch = Batch.random(device, [100])
    arguments = batch.paged()
    batch = batch.select([0, 0, 0])
    for name in ("q", "page_table", "kv_lens"):
        arguments[name] = arguments[name].expand(3, *arguments[name].shape[1:])
    batch.check(arguments)


@pytest.mark.parametrize(("queries", "keys"), [(300, 5000), (1, 5000), (5, 5000), (9, 5000)])
def test_batch_invariant_bits_do_not_depend_on_the_batch(device, queries, keys):
    kv_lens = [length if device != "cpu" else length // 10 + 1 for length in (keys, *range(3, 1900, 30))]
    batch = Batch.random(device, kv_lens[:64], [queries] + [1] * 63)
    others = list(range(1, 64))
    alone = batch.select([0]).check(batch_invariant=True)
    first = attend(batch.select([0, *others]).paged(), batch_invariant=True)
    last = attend(batch.select([*others, 0]).paged(table_width=999), batch_invariant=True, max_q_len=1)
    assert_same_bits([x[:queries] for x in first], alone)
    assert_same_bits([x[-queries:] for x in last], alone)
    assert_same_bits([x[queries:] for x in first], [x[:-queries] for x in last])


def test_a_prompt_in_chunks_matches_the_whole(device):
    batch = Batch.random(device, [1000], [300])
    arguments = batch.paged()
    chunks = [
        attend({**arguments, "q": q, "q_offsets": offsets([100], device), "kv_lens": arguments["kv_lens"] - later})
        for q, later in zip(arguments["q"].split(100), (200, 100, 0), strict=True)
    ]
    batch.assert_matches(*map(torch.cat, zip(*chunks, strict=True)))


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize("queries", [1, 40])
def test_pages_past_two_billion_elements(queries):
    needs_gpu_memory(13)
    batch = Batch.random("cuda", [40], [queries], heads=(8, 8))
    k_cache, v_cache = (torch.zeros(131080, 16, 8, 128, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    results = []
    for first_page in (131071, 0):
        assert not k_cache[:131071].any() and not v_cache[:131071].any()
        neve.append_kv_(k_cache, v_cache, batch.k[0], batch.v[0], first_page * 16 + torch.arange(40, device="cuda"))
        table = first_page + torch.arange(3, dtype=torch.int32, device="cuda")[None]
        results.append(batch.check({**batch.paged(), "k_cache": k_cache, "v_cache": v_cache, "page_table": table}))
    assert_same_bits(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 9])
def test_a_long_fp8_sum_stays_exact(gpu, queries):
    batch = Batch.random(gpu, [131072], [queries], cache_dtype=torch.float8_e4m3fn)
    batch.q[0].zero_(), batch.v[0].fill_(1.5)
    # Nine queries go to the prefill kernel, which never splits a batch-invariant request.
    assert (attend(batch.paged(), batch_invariant=True)[0] == 1.5).all()


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_scratch_does_not_grow_with_the_context(batch_invariant):
    needs_gpu_memory(10)

    def peak_bytes(kv_lens):
        batch = Batch.random("cuda", kv_lens, heads=(64, 4), width=256)
        arguments = batch.paged()
        gc.collect()  # Garbage that is freed during the call would count as scratch.
        torch.cuda.reset_peak_memory_stats()
        out, lse = neve.paged_attention(**arguments, return_lse=True, batch_invariant=batch_invariant)
        memory = torch.cuda.memory_stats()
        # Eight heads of the oracle's float64 are enough here, and fit in memory.
        two_per_group = Batch([q[:, ::8] for q in batch.q], batch.k, batch.v)
        two_per_group.assert_matches(out[:, ::8], lse[:, ::8])
        return memory["requested_bytes.all.peak"] - memory["requested_bytes.all.current"]

    sms = torch.cuda.get_device_properties().multi_processor_count
    assert peak_bytes([131072]) == peak_bytes([64]) <= 1100 * (4 * 64 * sms + 17 * 64)
    assert peak_bytes([64] * 600) <= 1100 * (4 * 64 * sms + 17 * 64 * 600 * batch_invariant) + 16 * 64 * 600


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_one_graph_serves_any_lengths(batch_invariant):
    def paged(batch):
        return batch.paged(table_width=512, pages=600)

    static = paged(Batch.random("cuda", [1, 1, 1, 1]))
    graph, (out, lse) = capture(
        lambda: neve.paged_attention(**static, return_lse=True, batch_invariant=batch_invariant)
    )
    for seed, kv_lens in enumerate(([8192, 17, 0, 300], [2, 2, 2, 2])):
        batch = Batch.random("cuda", kv_lens, seed=seed)
        for name, tensor in paged(batch).items():
            static[name].copy_(tensor)
        out.fill_(torch.nan), lse.fill_(torch.nan)
        graph.replay()
        batch.assert_matches(out, lse)


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_queued_calls_each_see_their_own_lengths():
    whole = Batch.random("cuda", [900, 900])
    arguments = whole.paged()
    steps = torch.tensor([[5, 900], [700, 3]], dtype=torch.int32, device="cuda")
    neve.paged_attention(**arguments)
    torch.cuda._sleep(400_000_000)
    results = []
    for lengths in steps:
        arguments["kv_lens"].copy_(lengths)
        results.append(neve.paged_attention(**arguments, return_lse=True))
    for lengths, result in zip(steps.tolist(), results, strict=True):
        k, v = ([x[:n] for x, n in zip(side, lengths, strict=True)] for side in (whole.k, whole.v))
        Batch(whole.q, k, v).assert_matches(*result)


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_overlapping_launches_wait_for_each_other():
    """Each kernel of the chain reads what the one before it wrote, with no kernel of torch's between them."""
    batch = Batch.random("cuda", [4000, 60, 900], heads=(8, 8))
    arguments = batch.paged()
    slots = arguments["page_table"][:, 1] * 16

    def chain(between):
        caches = {name: arguments[name].clone() for name in ("k_cache", "v_cache")}
        q = arguments["q"]
        for _ in range(20):
            out, lse = neve.paged_attention(**{**arguments, **caches, "q": q}, return_lse=True, v_scale=8.0)
            between()
            neve.append_kv_(*caches.values(), out, q, slots, k_scale=8.0, v_scale=64.0)
            between()
            q, _ = neve.merge_attention(out, lse, arguments["q"], lse)
            between()
        return q

    expected = chain(torch.cuda.synchronize)
    graph, q = capture(lambda: chain(lambda: None))
    for _ in range(5):
        graph.replay()
        assert torch.equal(as_bytes(q), as_bytes(expected)) and q.isfinite().all()


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize("changed", ["kv_lens", "q_offsets", "page_offsets", "page_table"])
@pytest.mark.parametrize("latent", [False, True])
def test_indices_may_be_written_by_the_kernel_just_before(changed, latent):
    """The schedule is drawn up early, from indices that an overlapping kernel has yet to write."""
    lengths = [4000, 60, 900, 2000], [1, 3, 50, 1]
    batch = latent_batch("cuda", *lengths) if latent else Batch.random("cuda", *lengths, heads=(8, 8))
    arguments, operator = batch.paged(flat=True), mla if latent else neve.paged_attention
    batch.assert_matches(*attend(arguments, operator), scale=LATENT_SCALE if latent else None)
    assert_indices_are_read_late(arguments, changed, operator)


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_no_number_of_tokens_needs_another_module(monkeypatch):
    arguments = Batch.random("cuda", [4096], [4096]).paged()
    neve.paged_attention(**arguments)
    monkeypatch.setattr(neve.build.Kernel, "load_for", lambda *_: pytest.fail("another module was loaded"))
    lse = [
        neve.paged_attention(**{**arguments, "q": arguments["q"][:tokens]}, return_lse=True)[1][-1]
        for tokens in (*range(1, 4096, 7), 4096)
    ]
    assert torch.stack(lse).isfinite().all()


@pytest.mark.parametrize("queries", [1, 80], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "lead"),
    [
        *((torch.bfloat16, torch.float8_e4m3fn, lead) for lead in (12, 18, 22, 26, 60)),
        *((torch.float16, cache, lead) for cache in (torch.float8_e4m3fn, torch.float16) for lead in (12, 18, 22)),
    ],
    ids=str,
)
def test_an_attention_sink_does_not_drown_the_other_keys(device, dtype, cache_dtype, lead, queries):
    """Key 0 leads the others by so many nats and has the value 0, so the result is the sum of tiny weights."""
    keys, requests = (32768, 140 if queries == 1 else 1) if device != "cpu" else (512, 1)
    q, k = torch.zeros(queries, 4, 128, device=device), torch.zeros(keys, 1, 128, device=device)
    q[..., 0], k[0, :, 0], k[1:, :, 0] = 1, lead, torch.randn(keys - 1, 1, device=device) / 4
    v = (1 + torch.randn(keys, 1, 128, device=device) / 8).index_fill(0, torch.tensor([0], device=device), 0)
    batch = Batch([q.to(dtype)], [k.to(cache_dtype)], [(256 * v).to(cache_dtype)])
    arguments = batch.paged()
    for name in ("q", "page_table", "kv_lens") if requests > 1 else ():  # A block then takes a whole request.
        arguments[name] = arguments[name].repeat_interleave(requests, 0)
    out = neve.paged_attention(**arguments, scale=1.0)
    exact = dense_attention(batch.q[0], batch.k[0], batch.v[0], torch.float64, scale=1.0)[0]
    # Plain PyTorch loses these weights too, so the bound is in units of the result's last place.
    torch.testing.assert_close(out.double(), exact.repeat(requests, 1, 1), rtol=2 * torch.finfo(dtype).eps, atol=0)
