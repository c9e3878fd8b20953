"""Attention under torch.compile, beyond the contract suite."""

import subprocess
import sys

import pytest
import torch

import neve
from tests.support.batches import Batch
from tests.support.memory import assert_same_bits

pytestmark = pytest.mark.no_memcheck


def compile_afresh(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True)


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_attention_sees_an_append_whose_result_is_unused(device, cache_dtype):
    def layer(arguments, k, v, slots):
        neve.append_kv_(arguments["k_cache"], arguments["v_cache"], k, v, slots, k_scale=0.5)
        return neve.paged_attention(**arguments, k_scale=0.5, window=(20, None), softcap=30.0, scale=0.1)

    batch, new = Batch.random(device, [40, 9], cache_dtype=cache_dtype), Batch.random(device, [2], seed=1)
    results = []
    for function in (layer, compile_afresh(layer)):
        arguments = batch.paged()
        slots = torch.stack([arguments["page_table"][0, 2] * 16 + 7, arguments["page_table"][1, 0] * 16 + 8])
        results.append([function(arguments, new.k[0], new.v[0], slots), arguments["k_cache"], arguments["v_cache"]])
    assert_same_bits(*results)


@pytest.mark.parametrize("return_lse", [False, True])
def test_traced_outputs_have_the_real_layout(device, return_lse):
    def attention(arguments):
        results = neve.paged_attention(**arguments, return_lse=return_lse)
        results = results if return_lse else (results,)
        return results, [result.stride() for result in results]

    arguments = Batch.random(device, [40, 9], [3, 2], width=192, v_width=128).paged()
    arguments["q"] = arguments["q"].transpose(0, 1).contiguous().transpose(0, 1)
    (traced, traced_strides), (real, real_strides) = compile_afresh(attention)(arguments), attention(arguments)
    assert_same_bits(traced, real)
    assert traced_strides == real_strides == [(1024, 128, 1), (8, 1)][: len(real)]


@pytest.mark.parametrize(
    ("shape", "split", "split_outside"),
    [
        pytest.param((2, 5, 16, 3, 64), lambda pool: (pool[0], pool[1]), False, id="first-axis"),
        pytest.param((5, 2, 16, 3, 64), lambda pool: (pool[:, 0], pool[:, 1]), False, id="second-axis"),
        pytest.param((4, 2, 5, 16, 3, 64), lambda pool: (pool[2, 0], pool[2, 1]), False, id="one-of-many-layers"),
        pytest.param((7, 5, 16, 3, 64), lambda pool: (pool[-2], pool[-1]), False, id="from-the-end"),
        pytest.param((6, 16, 3, 200), lambda pool: (pool[1:, ..., :64], pool[1:, ..., 64:128]), False, id="gaps"),
        pytest.param((5, 16, 3, 128), lambda pool: (pool[..., :64], pool[..., 64:]), True, id="last-axis-outside"),
        pytest.param((5, 2, 16, 3, 64), lambda pool: (pool[:, 0], pool[:, 1]), True, id="second-axis-outside"),
    ],
)
def test_caches_that_are_views_of_one_pool_stay_apart(device, shape, split, split_outside):
    def append(caches, k, v, slots):
        neve.append_kv_(*(caches if split_outside else split(caches)), k, v, slots)

    compiled = compile_afresh(append)
    for tokens in (7, 11):
        batch = Batch.random(device, [tokens], heads=(3, 3), width=64)
        pools = [torch.zeros(shape, dtype=torch.bfloat16, device=device) for _ in range(2)]
        for function, pool in zip((append, compiled), pools, strict=True):
            function(
                split(pool) if split_outside else pool, batch.k[0], batch.v[0], torch.arange(tokens, device=device) * 5
            )
        assert_same_bits(*pools)
        assert pools[0].any()


@pytest.mark.parametrize("view_outside", [False, True])
def test_an_output_that_is_a_view_lands_in_its_place(device, view_outside):
    def attention(arguments, buffer):
        neve.paged_attention(**arguments, out=buffer if view_outside else buffer[1:, 1])

    compiled = compile_afresh(attention)
    for kv_lens in ([40, 9, 3, 5, 70], [6] * 11):
        arguments = Batch.random(device, kv_lens).paged()
        buffers = torch.zeros(2, len(kv_lens) + 1, 2, 8, 128, dtype=torch.bfloat16, device=device)
        expected, actual = buffers[0].clone(), buffers[1].clone()
        expected[1:, 1] = neve.paged_attention(**arguments)
        compiled(arguments, actual[1:, 1] if view_outside else actual)
        assert_same_bits(actual, expected)


def test_the_first_use_of_a_name_may_be_inside_a_trace(device, tmp_path, monkeypatch):
    monkeypatch.setenv("NEVE_CACHE_DIR", str(tmp_path))
    program = f"""
import torch, neve
out, lse = torch.ones(3, 2, 8, device="{device}"), torch.zeros(3, 2, device="{device}")
@torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
def merge():
    return neve.merge_attention(out, lse, 3 * out, lse)
print(merge()[0].unique().tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[2.0]"


def test_a_longest_length_that_is_read_from_a_tensor_compiles_once(device):
    def attend(q, offsets):
        return neve.ragged_attention(q, q, q, offsets, offsets, max_q_len=offsets.diff().max().item())

    torch.compiler.reset()
    q, compiled = (
        torch.randn(40, 2, 64, device=device).half(),
        torch.compile(attend, fullgraph=True, backend="aot_eager"),
    )
    for middle in (20, 3, 31):
        offsets = torch.tensor([0, middle, 40], device=device)
        with torch.compiler.set_stance("default" if middle == 20 else "fail_on_recompile"):
            assert torch.equal(compiled(q, offsets), attend(q, offsets))
