"""Malformed and unsupported calls, refused on meta tensors as they are on a GPU."""

import pytest
import torch

import neve
from neve import UnsupportedError
from neve.ops.attention.decode.steps import choose_grid
from tests.support.batches import Batch

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*shape):
    return meta(*shape, dtype=torch.int32)


def paged(width=128, v_width=None, dtype=BF16, **changes):
    caches = {"k_cache": meta(9, 16, 2, width, dtype=dtype), "v_cache": meta(9, 16, 2, v_width or width, dtype=dtype)}
    arguments = {"q": meta(3, 8, width, dtype=dtype), **caches, "page_table": ints(3, 4), "kv_lens": ints(3)}
    return neve.paged_attention(**{**arguments, **changes})


def dense(width=128, dtype=BF16, **changes):
    keys = meta(2, 9, 2, width, dtype=dtype)
    return neve.attention(**{"q": meta(2, 5, 8, width, dtype=dtype), "k": keys, "v": keys, **changes})


def ragged(operator=neve.ragged_attention, **changes):
    arguments = {"q": meta(5, 8, 64), "k": meta(9, 2, 64), "v": meta(9, 2, 64), "q_offsets": ints(3)}
    return operator(**{**arguments, "kv_offsets": ints(3), **changes})


def peers_ragged(**changes):
    return ragged(neve.ragged_attention, **changes)


def nvfp4(**changes):
    cache, scales = meta(9, 16, 2, 64, dtype=torch.uint8), meta(9, 16, 2, 8, dtype=E4M3)
    arguments = {"k_cache": cache, "v_cache": cache, "k_block_scales": scales, "v_block_scales": scales, **changes}
    return neve.paged_attention(meta(3, 8, 128), page_table=ints(3, 4), kv_lens=ints(3), **arguments)


def mla(width=512, **changes):
    arguments = {"q_latent": meta(3, 16, width), "q_rope": meta(3, 16, 64), "latent_cache": meta(9, 64, width)}
    arguments |= {"rope_cache": meta(9, 64, 64), "page_table": ints(3, 4), "kv_lens": ints(3), "scale": 0.1}
    return neve.mla_attention(**{**arguments, **changes})


def lightning(**changes):
    arguments = {"q": meta(3, 2, 32), "k": meta(3, 2, 32), "v": meta(3, 2, 64), "slope": meta(2)}
    return neve.lightning_attention_(**{**arguments, "state": meta(3, 2, 32, 64, dtype=torch.float32), **changes})


def append(**changes):
    arguments = {"k_cache": meta(9, 16, 2, 64), "v_cache": meta(9, 16, 2, 64), "k": meta(3, 2, 64), "v": meta(3, 2, 64)}
    return neve.append_kv_(**{**arguments, "slots": ints(3), **changes})


def merge(width=64, dtype=BF16, **changes):
    out, lse = meta(3, 2, width, dtype=dtype), meta(3, 2, dtype=torch.float32)
    return neve.merge_attention(**{"out_a": out, "lse_a": lse, "out_b": out, "lse_b": lse, **changes})


PACKED = meta(9, 64, 656, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "changes", "error", "message"),
    [
        (paged, {"width": 100}, UnsupportedError, "head dim 100; on a GPU it must be a multiple of 8"),
        (paged, {"width": 576}, UnsupportedError, "head dim of q is 576; on a GPU it must be at most 512"),
        (paged, {"v_width": 520}, UnsupportedError, "v_cache is 520"),
        (paged, {"dtype": torch.float32}, UnsupportedError, "q is float32"),
        (paged, {"k_cache": meta(9, 16, 2, 132)[..., :128]}, UnsupportedError, "every row of k_cache must start"),
        (paged, {"v_cache": meta(9, 16, 2, 136)[..., 1:129]}, UnsupportedError, "every row of v_cache must start"),
        (paged, {"q": meta(2**26, 8, 128), "q_offsets": ints(4)}, UnsupportedError, "tokens times its heads"),
        (paged, {"q": meta(3, 7, 128)}, ValueError, "q has 7 heads"),
        (paged, {"q": meta(3, 8, 64)}, ValueError, "q has head dim 64, but k_cache has 128"),
        (paged, {"q": meta(4, 8, 128)}, ValueError, "without q_offsets"),
        (paged, {"q": meta(3, 8, 128, dtype=torch.float16)}, TypeError, "k_cache must be float16 or"),
        (paged, {"v_cache": meta(9, 16, 2, 128, dtype=E4M3)}, TypeError, "v_cache must be bfloat16"),
        (paged, {"v_cache": meta(9, 8, 2, 128)}, ValueError, r"v_cache must have shape \[9, 16, 2, 128\]"),
        (paged, {"k_cache": meta(9, 0, 2, 128)}, ValueError, "only its number of pages may be 0"),
        (paged, {"page_table": ints(12)}, ValueError, "A flat list needs page_offsets"),
        (paged, {"page_table": ints(2, 4)}, ValueError, "a row for each of kv_lens"),
        (paged, {"page_offsets": ints(4)}, ValueError, "With page_offsets it is a flat"),
        (paged, {"q_offsets": ints(3)}, ValueError, r"q_offsets must have shape \[4\]"),
        (paged, {"kv_lens": [1, 2, 3]}, TypeError, "kv_lens must be a tensor, not list"),
        (paged, {"sinks": meta(2)}, ValueError, r"sinks must have shape \[8\]"),
        (paged, {"k_scale": meta(8)}, ValueError, r"k_scale must have shape \[2\]"),
        (paged, {"v_scale": 0.0}, ValueError, "v_scale must be finite"),
        (paged, {"scale": float("nan")}, ValueError, "scale must be finite"),
        (paged, {"scale": meta()}, TypeError, "scale must be a number"),
        (paged, {"softcap": -1}, ValueError, "softcap must be finite"),
        (paged, {"softcap": 1e-60}, ValueError, "softcap must be finite"),
        (paged, {"window": 128}, TypeError, r"window must be \(left, right\)"),
        (paged, {"window": (-1, -1)}, ValueError, "or None for no limit"),
        (paged, {"window": (1.5, 0)}, TypeError, "window must be an integer"),
        (paged, {"max_q_len": -1}, ValueError, "max_q_len must be at least 0"),
        (paged, {"out": meta(3, 8, 64)}, ValueError, r"out must have shape \[3, 8, 128\]"),
        (paged, {"out": meta(3, 8, 128, dtype=torch.float32)}, TypeError, "out must be bfloat16"),
        (paged, {"out": meta(1, 8, 128).expand(3, 8, 128)}, ValueError, "out is written"),
        (paged, {"tree_mask": meta(3, 4)}, TypeError, "tree_mask must be bool"),
        (paged, {"tree_mask": meta(4, 4, dtype=torch.bool)}, ValueError, "a row for each token of q"),
        (paged, {"alibi_slopes": meta(2, 8)}, ValueError, r"alibi_slopes must have shape \[3, 8\]"),
        (dense, {"width": 100}, UnsupportedError, "k has head dim 100; on a GPU it must be a multiple of 8"),
        (dense, {"width": 520}, UnsupportedError, "head dim of q is 520"),
        (dense, {"dtype": torch.float32}, UnsupportedError, "q is float32"),
        (dense, {"k": meta(3, 9, 2, 128)}, ValueError, r"k must have shape \[2, 9, 2, 128\]"),
        (dense, {"v": meta(2, 8, 2, 128)}, ValueError, r"v must have shape \[2, 9, 2, 128\]"),
        (dense, {"k": meta(2, 9, 2, 128, dtype=E4M3)}, TypeError, "k must be bfloat16"),
        (dense, {"k": meta(2, 9, 0, 128)}, ValueError, "heads and head dim must not be 0"),
        (dense, {"mask": meta(9, 5)}, ValueError, r"does not broadcast to \[2, 8, 5, 9\]"),
        (dense, {"mask": ints(5, 9)}, TypeError, "mask must be bool or bfloat16 or float32, not int32"),
        (dense, {"mask": meta(9, 5).T}, ValueError, "last dimension of mask must be contiguous"),
        (ragged, {"kv_offsets": ints(4)}, ValueError, r"kv_offsets must have shape \[3\]"),
        (ragged, {"kv_lens": ints(3)}, ValueError, r"kv_lens must have shape \[2\]"),
        (ragged, {"q_offsets": ints(0)}, ValueError, "q_offsets is empty"),
        (peers_ragged, {"packed_mask": meta(7, dtype=torch.uint8)}, ValueError, "must be given together"),
        (peers_ragged, {"rope_theta": 0.0}, ValueError, "rope_theta must be finite"),
        (nvfp4, {"v_block_scales": None}, ValueError, "v_block_scales is missing"),
        (nvfp4, {"k_block_scales": meta(9, 16, 2, 4, dtype=E4M3)}, ValueError, "one for 16 values of k_cache"),
        (mla, {"width": 1024}, UnsupportedError, "the width of q_latent is 1024; on a GPU it must be at most 512"),
        (mla, {"rope_cache": None}, ValueError, "q_rope needs a rope_cache"),
        (mla, {"latent_cache": meta(9, 64, 512, dtype=E4M3)}, TypeError, "rope_cache must be float8_e4m3fn"),
        (mla, {"latent_cache": PACKED}, ValueError, "rope_cache must be None"),
        (mla, {"latent_cache": PACKED[..., :576], "rope_cache": None}, ValueError, r"must have shape \[9, 64, 656\]"),
        (mla, {"latent_cache": PACKED, "rope_cache": None, "latent_scale": 2.0}, ValueError, "holds its own scales"),
        (mla, {"latent_scale": meta(4)}, ValueError, r"latent_scale must have shape \[\]"),
        (mla, {"latent_scale": 0.0}, ValueError, "latent_scale must be"),
        (mla, {"sinks": meta(8)}, ValueError, r"sinks must have shape \[16\]"),
        (mla, {"indices": ints(2, 64)}, ValueError, r"indices must have shape \[3, 64\]"),
        (mla, {"indices": ints(3, 0)}, ValueError, "indices has no columns"),
        (mla, {"precision": "fp8"}, ValueError, "precision must be .*8bit"),
        (paged, {"q": meta(3, 8, 64, dtype=E4M3)}, TypeError, "so k_cache must be FP8 too"),
        (paged, {"indices": ints(3, 9), "alibi_slopes": meta(8)}, ValueError, "indices and alibi_slopes cannot"),
        (paged, {"indices": ints(3, 9), "rope_theta": 1e4}, ValueError, "indices and rope_theta cannot"),
        (mla, {"q_rope": meta(3, 8, 64)}, ValueError, r"q_rope must have shape \[3, 16, 64\]"),
        (mla, {"rope_cache": meta(9, 16, 64)}, ValueError, r"rope_cache must have shape \[9, 64, 64\]"),
        (mla, {"scale": None}, TypeError, "scale must be a number"),
        (lightning, {"state": meta(3, 2, 32, 64)}, TypeError, "state must be float32"),
        (lightning, {"state": meta(3, 2, 64, 32, dtype=torch.float32)}, ValueError, "that of q, then v's head dim"),
        (lightning, {"slope": meta(2, 1, 1)}, ValueError, r"slope must have shape \[2\]"),
        (append, {"slots": ints(4)}, ValueError, r"slots must have shape \[3\]"),
        (append, {"v": meta(3, 2, 32)}, ValueError, r"v must have shape \[3, 2, 64\]"),
        (append, {"k": meta(3, 4, 64)}, ValueError, r"k must have shape \[3, 2, 64\]"),
        (append, {"k_cache": meta(1, 16, 2, 64).expand(9, -1, -1, -1)}, ValueError, "k_cache is written"),
        (merge, {"width": 12}, UnsupportedError, "out_a has head dim 12"),
        (merge, {"dtype": torch.float64}, UnsupportedError, "out_a is float64"),
        (merge, {"lse_b": meta(3, 2)}, TypeError, "lse_b must be float32"),
        (merge, {"lse_a": meta(2, 3, dtype=torch.float32)}, ValueError, r"lse_a must have shape \[3, 2\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(call, changes, error, message):
    with pytest.raises(error, match=message):
        call(**changes)


def test_numbers_may_come_from_numpy():
    import numpy as np

    options = {"scale": np.float32(0.1), "softcap": np.int64(30), "k_scale": np.float16(2), "max_q_len": np.int32(4)}
    assert paged(**options, window=[np.int64(5), None]).shape == (3, 8, 128)


def test_the_kernels_limits_are_traceable():
    """On the CPU they are not checked at all, so only this shows a graph break in them without a GPU."""

    def layer(q, pool, table, lengths):
        neve.append_kv_(pool[0], pool[1], q[:, :2], q[:, 2:4], lengths)
        out, lse = neve.paged_attention(q, pool[0], pool[1], table, lengths, return_lse=True)
        out = neve.attention(out[None], q[None], q[None], mask=lengths > 0)[0]
        out = neve.ragged_attention(out, q, q, lengths, lengths, max_q_len=len(q))
        return neve.merge_attention(out, lse, out, lse)[0]

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert compiled(meta(3, 8, 128), meta(2, 9, 16, 2, 128), ints(3, 4), ints(3)).shape == (3, 8, 128)


@pytest.mark.parametrize("sm_count", [1, 3, 46, 108, 114, 132, 148])
def test_teams_divide_both_the_blocks_and_the_heads(sm_count):
    for kv_heads in range(1, 65):
        launch = choose_grid(5, kv_heads, sm_count, batch_invariant=False)
        assert max(1, sm_count - 3) <= launch.blocks <= sm_count and launch.blocks % 2**launch.log_team_blocks == 0
        assert kv_heads % 2 ** (launch.log_heads_per_step + launch.log_team_blocks) == 0


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize("layout", ["dense", "ragged", "paged"])
def test_a_repeated_call_follows_new_tensors_options_and_addresses(layout):
    operator = getattr(neve, "attention" if layout == "dense" else f"{layout}_attention")
    for seed, offset, options in ((0, 0, {}), (1, 0, {}), (2, 4, {}), (3, 0, {"window": (5, None)}), (4, 0, {})):
        batch = Batch.random("cuda", [70, 70], [9, 9], seed=seed)
        arguments = getattr(batch, layout)()
        q = arguments["q"]
        arguments["q"] = q.new_empty(q.numel() + offset)[offset:].view_as(q).copy_(q)
        batch.assert_matches(*operator(**arguments, causal=True, return_lse=True, **options), **options)
    with pytest.raises(ValueError, match="softcap must be"):
        operator(**arguments, causal=True, return_lse=True, softcap=-1.0)
