"""For each operator, a random call within the limits of its kernel."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import neve
from tests.fuzz.draw import BF16, FP32
from tests.support.batches import Batch, draw_indices, offsets
from tests.support.gradients import assert_gradients_match
from tests.support.latent import latent_batch
from tests.support.products import CONVERTED_PAIRS, PAIRS, STREAMED_PAIRS, own_dtype

E4M3 = torch.float8_e4m3fn


class Call(NamedTuple):
    arguments: dict
    units: float = 1
    """How many units in the last place of the largest value float32 arithmetic may add. With 0 the bits must agree."""
    function: Callable | None = None
    judge: Callable | None = None
    """Takes the results, in place of a comparison with the reference."""
    precision: torch.dtype | None = None
    """That of the products which a wider result is a sum of."""


def _attention_options(d, heads):
    return {
        "causal": d.flag(),
        "window": d.maybe((d.maybe(d.size(300), 0.8), d.maybe(d.size(300)))),
        "softcap": d.maybe(d.one(2.0, 50.0), 0.2),
        "sinks": d.maybe(d.values(heads)),
        "alibi_slopes": d.maybe(torch.rand(heads) / 8, 0.15),
        "scale": d.maybe(0.03),
        "batch_invariant": d.one(False, False, True),
        "return_lse": True,
    }


def _batch(d, kv_lens, q_lens, widest=512, **options):
    kv_heads, width = d.size(4), d.one(64, 128, d.size(widest, 8))
    heads, v_width = (kv_heads * d.size(9), kv_heads), d.maybe(d.size(widest, 8), 0.2)
    batch = Batch.random("cpu", kv_lens, q_lens, heads=heads, width=width, v_width=v_width, dtype=d.half, **options)
    return batch, _attention_options(d, heads[0])


def _with_gradients(operator):
    def call(**arguments):
        leaves = {name: arguments[name].detach().requires_grad_() for name in "qkv"}
        out, lse = operator(**arguments | leaves)
        return out.detach(), lse.detach(), *torch.autograd.grad(out, list(leaves.values()), _cotangent(out))

    return call


def _by_the_oracle(batch, options, differentiated=False, masks=None, gap=0):
    """The reference keeps its weights in float32, so it does not show what plain 16-bit attention loses."""
    options = {name: value for name, value in options.items() if value is not None} | {"masks": masks}
    for name in ("return_lse", "batch_invariant", "deterministic", "max_q_len", "mask", "tree_mask"):
        options.pop(name, None)

    def judge(out, lse, *others):
        batch.assert_matches(out, lse, **options)
        if differentiated:
            cotangents = _cotangent(out).flatten(0, -3), torch.zeros_like(lse).flatten(0, -2)
            assert_gradients_match(batch, cotangents, *others[:3], gap=gap, **options)

    return judge


def _cotangent(out):
    return torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)


def attention(d):
    size, queries, keys, differentiated = d.size(3), d.size(400), d.size(700, least=2), d.flag()
    batch, options = _batch(d, [keys] * size, [queries] * size, 256 if differentiated else 512)
    shape = [d.one(1, full) for full in (size, batch.q[0].shape[1], queries)]
    options["mask"] = d.maybe(d.one(torch.rand(*shape, keys) < 0.8, d.values(*shape, keys, dtype=d.one(d.half, FP32))))
    options["deterministic"] = d.flag()
    masks = None if options["mask"] is None else options["mask"].expand(size, -1, -1, -1)
    function, blocks = _with_gradients(neve.attention) if differentiated else None, {}
    if not differentiated and max(batch.q[0].shape[-1], batch.v[0].shape[-1]) <= 256 and d.flag():
        side = d.one(32, 96, 128)
        blocks = {"block_size": side, "block_mask": torch.rand(*shape[:2], -(-queries // side), -(-keys // side)) < 0.6}
        shown = blocks["block_mask"].repeat_interleave(side, 2).repeat_interleave(side, 3)[..., :queries, :keys]
        shown = shown.expand(size, -1, -1, -1)
        masks = (
            shown if masks is None else masks & shown if masks.dtype == torch.bool else masks.where(shown, -torch.inf)
        )
    return Call(
        batch.dense() | options | blocks, function=function, judge=_by_the_oracle(batch, options, differentiated, masks)
    )


def ragged_attention(d):
    requests, differentiated = d.size(9), d.flag()
    batch, options = _batch(
        d, [40, *d.lengths(requests, 600)], [9, *d.lengths(requests, 300)], 256 if differentiated else 512
    )
    arguments = batch.ragged(gap=(gap := d.one(0, 5))) | options | {"deterministic": d.flag()}
    function = _with_gradients(neve.ragged_attention) if differentiated else None
    return Call(arguments, function=function, judge=_by_the_oracle(batch, options, differentiated, gap=gap))


def paged_attention(d):
    requests, cache_dtype = d.size(12), d.one(None, None, E4M3, torch.float8_e5m2)
    q_lens = d.one(None, [2, *d.lengths(requests, 6)], [2, *d.lengths(requests, 200)])
    batch, options = _batch(d, [3, *d.lengths(requests, 3000)], q_lens, cache_dtype=cache_dtype)
    options |= {"k_scale": d.maybe(0.5), "v_scale": d.maybe(torch.rand(batch.k[0].shape[1]) + 0.5)}
    options |= {
        "max_q_len": d.maybe(d.size(9)),
        "tree_mask": d.maybe(torch.rand(sum(map(len, batch.q)), 8) < 0.7, 0.15),
    }
    arguments = batch.paged(d.one(1, 16, 64, d.size(100)), flat=d.flag(), head_major=d.flag()) | options
    masks = _tree_masks(batch, options["tree_mask"])
    if masks is None and options["alibi_slopes"] is None:
        arguments["indices"], masks = _chosen_keys(d, batch)
    return Call(arguments, judge=_by_the_oracle(batch, options, masks=masks))


def _tree_masks(batch, tree_mask):
    if tree_mask is None:
        return None
    masks = []
    for rows, k in zip(tree_mask.split([len(q) for q in batch.q]), batch.k, strict=True):
        columns = torch.arange(len(k)) - (len(k) - len(rows))
        inside = columns.clamp(0, rows.shape[1] - 1)
        masks.append(rows[:, inside] | (inside != columns))
    return masks


def _chosen_keys(d, batch):
    """`indices` or None, and the masks that stand for them."""
    if not d.maybe(True, 0.3):
        return None, None
    return draw_indices(batch, d.size(300))


def mla_attention(d):
    requests, widths = d.size(5), d.one((512, 64), (512, 64), (256, 64), (d.size(512, 16), d.one(0, 16, 48)))
    kv_lens, q_lens = [3, *d.lengths(requests, 1500)], d.one(None, [2, *d.lengths(requests, 9)])
    batch = latent_batch("cpu", kv_lens, q_lens, d.size(40), widths, dtype=d.half, cache_dtype=d.maybe(E4M3))
    arguments = batch.paged(d.one(1, 16, 64, d.size(100)), flat=d.flag())
    parts = [x for rows in (arguments.pop("q"), arguments.pop("k_cache")[:, :, 0]) for x in rows.split(widths, -1)]
    del arguments["v_cache"]
    for name, part in zip(("q_latent", "q_rope", "latent_cache", "rope_cache"), parts, strict=True):
        arguments[name] = part if part.shape[-1] else None
    options = {"scale": 0.03, "return_lse": True, "batch_invariant": d.flag(), "causal": d.flag()}
    options["sinks"] = d.maybe(d.values(batch.q[0].shape[1]))
    arguments["indices"], masks = _chosen_keys(d, batch)
    return Call(arguments | options, judge=_by_the_oracle(batch, options, masks=masks))


def index_scores(d):
    requests, heads, width = d.size(9), d.size(64), d.one(128, d.size(256, 16))
    q_lens, dtype = d.one(None, [2, *d.lengths(requests, 70)]), d.one(d.half, E4M3)
    batch = Batch.random("cpu", [3, *d.lengths(requests, 900)], q_lens, heads=(heads, 1), width=width)
    # Small integers, whose products and sums are exact in every format.
    arguments = batch.paged(d.one(1, 16, 64, d.size(100)))
    q, cache = arguments.pop("q").round().clamp(-2, 2).to(dtype), arguments.pop("k_cache")[:, :, 0].round().to(dtype)
    del arguments["v_cache"]
    arguments |= {"q": q, "key_cache": cache, "weights": d.values(len(q), heads).round()}
    arguments |= {name: d.maybe(d.ids(900, len(q))) for name in ("lens", "starts")}
    return Call(arguments | {"key_scales": d.maybe(torch.rand(cache.shape[:2]))}, 0)


def top_k_indices(d):
    rows, columns = d.size(9), d.size(160_000)
    scores = d.values(rows, columns, spread=d.one(1, 1e-3)) + d.one(0, 7)
    limits = {name: d.maybe(d.ids(columns, rows)) for name in ("lens", "starts")}
    return Call({"scores": scores.where(torch.rand(columns) < 0.9, -torch.inf), "k": d.size(9000), **limits}, 0)


def merge_attention(d):
    rows, width = (*d.leading(200), d.size(5)), d.size(520, 8)
    lses = {name: d.values(*rows, dtype=FP32).where(torch.rand(rows) < 0.9, -torch.inf) for name in ("lse_a", "lse_b")}
    return Call({"out_a": d.values(*rows, width), "out_b": d.values(*rows, width), **lses}, 2)


def lightning_attention_(d):
    size, heads, width, v_width = d.size(9), d.size(5), d.size(200), d.size(200)
    rows = {name: d.values(size, heads, own) for name, own in (("q", width), ("k", width), ("v", v_width))}
    return Call(rows | {"state": d.values(size, heads, width, v_width, dtype=FP32), "slope": torch.rand(heads)}, 4)


def _requests(d, most):
    """The tokens, the size of the pool, and the arguments that say whose they are."""
    lengths, kept = d.lengths(d.size(6), most), d.one(1, 1, 3)
    lengths = d.one(lengths, lengths, [1] * len(lengths))
    pool = len(lengths) * kept + 1
    slots = (torch.randperm(pool + 1)[: pool - 1] - 1).view(-1, kept)
    arguments = {"slots": slots if kept > 1 else slots[:, 0], "fresh": d.maybe(torch.rand(len(lengths)) < 0.5)}
    arguments["initial_slots"] = d.maybe(slots[:, -1].clone())
    if set(lengths) == {1}:
        return len(lengths), pool, arguments
    return sum(lengths) + d.one(0, 2), pool, arguments | {"q_offsets": offsets(lengths, "cpu")}


def _recurrence(d):
    """q, k and v, the states with their keys first, and the other arguments."""
    (tokens, pool, arguments), key_heads = _requests(d, 150), d.size(3)
    heads, key_dim, value_dim = key_heads * d.size(3), d.one(128, d.size(256, 8)), d.one(128, d.size(200, 8))
    q, k = (d.values(tokens, key_heads, key_dim, spread=key_dim**-0.5) for _ in "qk")
    arguments |= {"max_q_len": d.maybe(d.size(150)), "batch_invariant": d.flag()}
    return q, k, d.values(tokens, heads, value_dim), d.values(pool, heads, key_dim, value_dim), arguments


def gated_delta_rule_(d):
    q, k, v, states, arguments = _recurrence(d)
    decays = d.one(v.shape[1:2], (v.shape[1], k.shape[2]))
    g, beta = d.values(len(v), *decays, dtype=d.one(d.half, FP32)), torch.rand(v.shape[:2])
    if d.flag():
        arguments |= {"a_log": d.values(v.shape[1]) - 2, "dt_bias": d.maybe(d.values(*decays), 0.7)}
    else:
        g = -g.abs() / 8
    arguments |= {"q": q, "k": k, "v": v, "g": g, "beta": beta, "states": states}
    return Call(arguments | {"normalize": d.flag(), "scale": d.maybe(0.5)}, 8, precision=d.float)


def conv_delta_rule_(d):
    call = gated_delta_rule_(d)
    qkv = torch.cat([call.arguments.pop(name).flatten(1) for name in "qkv"], 1)
    (pool, channels), taps = (len(call.arguments["states"]), qkv.shape[1]), d.one(2, 4, 4, 4)
    weight = d.values(channels, taps, dtype=d.one(d.float, FP32), spread=0.5)
    call.arguments.update(qkv=qkv, conv_weight=weight, conv_states=d.values(pool, taps - 1, channels) / 8)
    call.arguments.update(conv_bias=d.maybe(d.values(channels) / 8))
    return call


def selective_scan_(d):
    c, b, x, states, arguments = _recurrence(d)
    arguments |= {"x": x, "dt": d.values(*x.shape[:2]), "b": b, "c": c, "states": states.mT.contiguous()}
    arguments |= {name: d.maybe(d.values(x.shape[1]), 0.7) for name in ("d", "dt_bias")}
    arguments |= {"a_log": d.values(x.shape[1]) - 2, "dt_min": d.one(0.0, 0.3), "dt_max": d.maybe(1.5)}
    if d.flag():
        arguments |= {"a_log": -arguments["a_log"].exp(), "exponentiated": True}
    return Call(arguments, 8, precision=d.float)


def causal_conv_(d):
    (tokens, pool, arguments), channels, taps = _requests(d, 80), d.size(2000), d.one(1, 2, 3, 4, 4)
    arguments |= {"x": d.values(tokens, channels), "weight": d.values(channels, taps, dtype=d.one(d.float, FP32))}
    arguments |= {"states": d.values(pool, d.one(max(taps - 1, 1), 4), channels), "bias": d.maybe(d.values(channels))}
    return Call(arguments | {"activation": d.maybe("silu", 0.6)}, 4)


def gated_rms_norm(d):
    leading, groups, size = d.leading(60), d.size(9), d.size(3000)
    arguments = {
        "x": d.values(*leading, groups * size),
        "z": d.values(*leading, *d.one([groups * size], [groups, size])),
    }
    arguments |= {"weight": d.maybe(d.values(d.one(size, groups * size)), 0.8), "kind": d.one("silu", "sigmoid")}
    return Call(arguments | {"group_size": size, "gate_first": d.flag(), "normalize": d.one(True, True, False)}, 4)


def append_kv_(d):
    tokens, heads, width, v_width, page_size = d.size(200), d.size(9), d.size(300, 8), d.size(300, 8), d.size(40)
    pages, cache_dtype = tokens // page_size + 2, d.one(d.half, E4M3, torch.float8_e5m2)
    arguments = {"slots": torch.randperm(pages * page_size + 2)[:tokens] - 1}
    for side, own in (("k", width), ("v", v_width)):
        arguments[side] = d.values(tokens, heads, own, dtype=d.half)
        arguments[f"{side}_cache"] = d.values(pages, page_size, heads, own, dtype=cache_dtype)
        arguments[f"{side}_scale"] = d.maybe(d.one(0.5, torch.rand(heads) + 0.5))
    return Call(arguments)


def append_latent_(d):
    tokens, page_size, is_packed = d.size(200), d.size(40), d.flag()
    pages, cache_dtype = tokens // page_size + 2, d.one(d.half, E4M3, torch.float8_e5m2)
    width, rope_width = 512 if is_packed else d.size(600, 8), d.one(64, 0, d.size(100, 8))
    arguments = {"slots": torch.randperm(pages * page_size + 2)[:tokens] - 1}
    for name, own in (("latent", width), ("rope", rope_width)):
        arguments[name] = d.values(tokens, own, dtype=d.half) if own else None
        arguments[f"{name}_cache"] = d.values(pages, page_size, own, dtype=cache_dtype) if own else None
    if not is_packed:
        return Call(arguments | {"latent_scale": d.maybe(d.one(0.5, torch.rand(()) + 0.5))}, 0)

    def packed(latent_cache, **others):
        neve.append_latent_(latent_cache, **others)
        return latent_cache

    cache = torch.zeros(pages, page_size, 528 + 2 * rope_width, dtype=torch.uint8)
    return Call(arguments | {"latent_cache": cache, "rope_cache": None}, 0, packed)


def _rows(d, step=1):
    width = d.one(d.size(40_000, step), d.size(9000, 8))
    return d.values(*d.leading(max(400_000 // width, 1)), width)


def _along_rows(d, x):
    return d.maybe(d.values(*d.one(x.shape, x.shape[-1:]), dtype=d.one(x.dtype, FP32)))


def rms_norm(d):
    x = _rows(d)
    weight = d.maybe(d.values(x.shape[-1], dtype=d.one(x.dtype, FP32)), 0.8)
    options = {"scale": _along_rows(d, x), "shift": _along_rows(d, x), "eps": d.one(1e-6, 0.1)}
    return Call({"x": x, "weight": weight, "weight_offset": 0 if weight is None else d.one(0, 1), **options}, 2)


def add_rms_norm_(d):
    arguments = rms_norm(d).arguments
    return Call(arguments | {"residual": d.values(*arguments["x"].shape), "gate": _along_rows(d, arguments["x"])}, 2)


def layer_norm(d):
    arguments = rms_norm(d).arguments
    del arguments["weight_offset"]
    return Call(arguments | {"bias": d.maybe(d.values(arguments["x"].shape[-1]))}, 2)


def add_layer_norm_(d):
    arguments = layer_norm(d).arguments
    return Call(arguments | {"residual": d.values(*arguments["x"].shape), "gate": _along_rows(d, arguments["x"])}, 2)


def activation(d):
    kind = d.one("silu", "gelu", "gelu_tanh", "gelu_sigmoid", "gpt_oss", "relu2")
    gated = kind == "gpt_oss" or d.flag()
    options = {"interleaved": d.flag(), "limit": d.maybe(1.5)} if gated else {}
    return Call({"x": _rows(d, 1 + gated), "kind": kind, "gated": gated, **options}, 4)


def _angles(d, dtype, *shape):
    angles, dtype = 6 * torch.rand(shape), d.one(dtype, FP32)
    return {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype), "interleaved": d.flag()}


def rms_norm_rope(d):
    rows, heads, pairs = d.leading(60), d.size(40), d.one(32, 64, d.size(130))
    x, weight = d.values(*rows, 2 * heads * pairs), d.maybe(d.values(2 * heads * pairs), 0.8)
    return Call({"x": x, "weight": weight, **_angles(d, d.float, *rows, d.one(1, heads), pairs)}, 2)


def rope_(d):
    rows, width = d.one((d.size(300),), (d.size(3), d.size(100))), d.one(128, d.size(300, least=2))
    positions, pairs = d.maybe(d.ids(50, *rows), 0.6), d.one(width // 2, d.size(width // 2))
    heads = {"q": d.values(*rows, d.size(33), width), "k": d.maybe(d.values(*rows, d.size(8), width), 0.8)}
    return Call({**heads, "positions": positions, **_angles(d, d.float, *(rows if positions is None else [50]), pairs)})


def rope_append_kv_(d):
    arguments = append_kv_(d).arguments
    tokens, _, width = arguments["k"].shape
    arguments |= {name: d.maybe(d.values(width, dtype=d.half)) for name in ("q_weight", "k_weight")}
    arguments |= {"q": d.values(tokens, d.size(33), width, dtype=d.half), "positions": d.ids(50, tokens)}
    return Call(arguments | _angles(d, d.half, 50, d.one(width // 2, d.size(width // 2))))


def quantize(d):
    format = d.one("fp8", "fp8_e5m2", "int8", "int4", "fp6", "nvfp4", "mxfp4", "mxfp8")
    has_own_block = format in ("nvfp4", "mxfp4", "mxfp8")
    x = d.values(d.size(300), d.size(3000, {"fp6": 8, "fp8": 1, "int8": 1}.get(format, 2)))
    block = None if has_own_block else d.one(None, (1, -1), (d.one(1, 1, d.size(200)), d.size(600, 16)))
    layout = d.one("row", "row" if block is None and not has_own_block else "column", *["swizzled"] * has_own_block)
    return Call(
        {"x": x, "format": format, "block": block, "scale_layout": layout, "pow2": block is not None and d.flag()}, 0
    )


def dequantize(d):
    return Call({"x": neve.quantize(**quantize(d).arguments), "dtype": d.float}, 0)


def pack_weight(d):
    format, block = d.one(("int4", (1, d.size(256, 32))), ("nvfp4", None), ("mxfp4", None))
    return Call({"w": neve.quantize(d.values(d.size(300), d.size(1500, 32)), format, block=block)}, 0)


def _product(d, rows, *leading):
    """Of small integers under powers of two, so the result is exact."""
    (x, w), features, depth = d.one(*PAIRS, *CONVERTED_PAIRS), d.size(700), d.size(2500, 32)
    bias = d.maybe(torch.randint(-4, 5, (*d.one(leading, ()), features)).to(d.float))
    out_dtype = d.one(own_dtype(x, w), FP32)
    return {
        "x": x.exact(*rows, depth)[0],
        "w": w.exact(*leading, features, depth)[0],
        "bias": bias,
        "out_dtype": out_dtype,
    }


def linear(d):
    batch = d.one((), (), (d.size(4),))
    return Call(_product(d, (*batch, d.size(600)), *batch) | {"batch_invariant": d.flag()}, 0)


def _layer_input(d, features):
    """Mostly of the few tokens that are streamed."""
    (x, w), depth = d.one(*STREAMED_PAIRS), d.size(2560, d.one(32, 256, 256))
    d.half, weight = x.format, w.exact(features, depth)[0]
    return {
        "x": d.values(d.one(d.size(16), d.size(16), d.size(200)), depth, dtype=d.half, spread=depth**-0.5),
        "w": weight,
        "bias": d.maybe(d.values(features, dtype=d.half)),
        "batch_invariant": d.one(False, False, True),
    }


def _norm_before(d, arguments):
    depth = arguments["x"].shape[1]
    return arguments | {
        "norm_weight": d.values(depth, dtype=d.one(d.half, d.half, FP32), spread=depth**-0.5),
        "eps": 1e-3,
    }


def norm_linear(d):
    gate = d.maybe(
        {"activation": d.one("silu", "gelu", "gpt_oss"), "interleaved": d.flag(), "limit": d.maybe(2.0)}, 0.5
    )
    arguments = _norm_before(d, _layer_input(d, d.size(9000, d.one(2, 16), least=32) + (not gate and d.flag())))
    return Call(arguments | (gate or {}) | {"return_normalized": d.flag()})


def add_linear_(d):
    arguments = _layer_input(d, features := d.size(5000, least=64))
    return Call(arguments | {"residual": d.values(len(arguments["x"]), features, dtype=d.one(d.half, FP32))})


def project_qkv_(d):
    heads, kv_heads, width, page_size = d.size(33), d.size(8), d.one(64, 128, d.size(256, 8, least=8)), d.size(40)
    arguments = _norm_before(d, _layer_input(d, (heads + 2 * kv_heads) * width))
    tokens, pairs = len(arguments["x"]), d.one(width // 2, width // 4, d.size(width // 2))
    pages, axes = tokens // page_size + 2, d.maybe(d.ids(3, pairs))
    for side in "kv":
        arguments[f"{side}_cache"] = torch.zeros(pages, page_size, kv_heads, width, dtype=d.half)
    arguments |= {name: d.maybe(d.values(width, dtype=d.half)) for name in ("q_weight", "k_weight")}
    arguments |= {"positions": d.ids(50, *[3] * (axes is not None), tokens), "axes": axes}
    return Call(
        arguments | _angles(d, d.half, 50, pairs) | {"slots": torch.randperm(pages * page_size + 2)[:tokens] - 1}
    )


def grouped_linear(d):
    groups, lengths = d.size(6), [1, *d.lengths(d.size(9), 200)]
    layout = {"offsets": offsets(lengths, "cpu"), "lens": d.maybe(torch.randint(150, (len(lengths),)))}
    layout["weight_ids"] = d.maybe(d.ids(groups, len(lengths)), 0.6)
    groups = len(lengths) if layout["weight_ids"] is None else groups
    return Call(_product(d, (sum(lengths) + d.one(0, 9),), groups) | layout, 0)


def lora_(d):
    tokens, adapters, rank, depth, features = d.size(300), d.size(9), d.size(72, 8), d.size(900, 8), d.size(900)
    shapes = {
        "y": (tokens, features),
        "x": (tokens, depth),
        "a": (adapters, rank, depth),
        "b": (adapters, features, rank),
    }
    arguments = {name: d.values(*shape, dtype=d.half, spread=0.25) for name, shape in shapes.items()}
    return Call(arguments | {"adapter_ids": d.ids(adapters, tokens), "scale": d.one(1.0, 0.25)})


def moe_route(d):
    groups, members = d.one(1, 1, d.size(8)), d.size(128, least=2)
    top_groups, experts = d.size(groups), groups * members
    # Far enough apart that rounding decides no choice.
    logits = torch.stack([torch.randperm(experts) for _ in range(d.size(100))]) * (4 / experts) - 2
    options = {
        "score": d.one("softmax", "sigmoid", "sqrt_softplus"),
        "renormalize": d.flag(),
        "groups": groups,
        "top_groups": top_groups,
    }
    return Call({"logits": logits, "top_k": d.size(min(32, top_groups * members)), **options}, 8)


def moe_sort(d):
    experts = d.size(1024)
    expert_map = d.maybe(d.ids(experts, 2 * experts))
    ids = d.ids(experts if expert_map is None else 2 * experts, d.size(5000), d.size(8))
    return Call({"ids": ids, "num_experts": experts, "align": d.one(1, d.size(128)), "expert_map": expert_map}, 0)


def moe(d):
    tokens, experts, top_k, hidden, inner = (
        d.one(1, d.size(300), d.size(300)),
        d.size(12),
        d.size(5),
        d.size(500, 32),
        d.size(300, 32),
    )
    format, block = d.one((None, None), (None, None), ("fp8", (1, -1)), ("mxfp4", None))
    arguments = {"x": d.values(tokens, hidden, dtype=BF16), "weights": torch.rand(tokens, top_k)}
    for name, shape in (("up", (experts, 2 * inner, hidden)), ("down", (experts, hidden, inner))):
        weight = d.values(*shape, dtype=BF16, spread=shape[2] ** -0.5)
        arguments[f"w_{name}"] = neve.quantize(weight, format, block=block) if format else weight
        arguments[f"{name}_bias"] = d.maybe(d.values(*shape[:2], dtype=BF16))
    options = {"activation": d.one("silu", "gelu_tanh", "gpt_oss"), "interleaved": d.flag(), "limit": d.maybe(2.0)}
    options |= {name: d.maybe(d.values(tokens, hidden, dtype=BF16), 0.5) for name in ("shared", "residual")}
    return Call(arguments | options | {"ids": d.ids(experts, tokens, top_k)}, 2)


def _filters(d, rows):
    def setting(values):
        return d.maybe(d.one(values, values[0].item()), 0.5)

    return {
        "temperature": d.one(0.0, 1.0, 0.7, torch.rand(rows) + 0.3),
        "top_k": setting(torch.tensor([d.size(3000) for _ in range(rows)])),
        "top_p": setting(0.05 + 0.9 * torch.rand(rows)),
        "min_p": setting(torch.rand(rows) / 5),
        "order": d.one("top_k_first", "min_p_first", "joint"),
    }


def _seeds(rows):
    return {"seed": torch.randint(10**6, (rows,)), "position": torch.randint(99, (rows,))}


def sampling_probs(d):
    rows = d.size(9)
    return Call({"logits": d.values(rows, d.size(160_000), spread=d.one(3, 8)), **_filters(d, rows)}, 200)


def penalize_(d):
    rows, vocabulary, length, biases = d.size(9), d.size(160_000), d.size(9000), d.size(600)
    arguments = {"logits": d.values(rows, vocabulary, spread=4), "tokens": d.ids(vocabulary, rows, length)}
    arguments |= {"lens": d.ids(length + 1, rows), "prompt_lens": d.maybe(d.ids(length, rows), 0.7)}
    arguments |= {name: d.one(1.0, 0.3, torch.rand(rows) + 0.5) for name in ("repetition", "frequency", "presence")}
    sparse = d.maybe({"bias_tokens": d.ids(vocabulary, rows, biases), "bias": d.values(rows, biases)}, 0.5)
    return Call(arguments | (sparse or {}) | {"softcap": d.maybe(5.0)}, 4)


def top_logprobs(d):
    logits = d.values(rows := d.size(9), vocabulary := d.size(160_000), spread=d.one(3, 8))
    tokens = d.maybe(d.ids(vocabulary, rows, *d.one((), (d.size(40),))), 0.7)
    return Call({"logits": logits, "n": d.size(min(vocabulary, 512)), "tokens": tokens}, 8)


def sample(d):
    arguments = sampling_probs(d).arguments
    return Call(arguments | _seeds(len(arguments["logits"])), 0)


def build_draft_tree(d):
    size, nodes = d.size(9), d.size(70)
    parents = (torch.rand(size, nodes) * torch.arange(nodes)).long() - (torch.rand(size, nodes) < 0.05).long()
    return Call({"parents": parents, "kv_lens": torch.randint(nodes, 999, (size,))}, 0)


def verify_draft(d):
    parents = build_draft_tree(d).arguments["parents"][:4, :12]
    logits = d.values(*parents.shape, d.size(9000, least=3), spread=2)
    logits[..., :3] += 9
    draft_probs = d.maybe((logits + torch.randn(logits.shape)).softmax(-1))
    draft = {"draft_tokens": d.ids(3, *parents.shape), "parents": d.maybe(parents, 0.7), "draft_probs": draft_probs}
    return Call({"logits": logits, **draft, **_filters(d, len(parents)), **_seeds(len(parents))}, 0)
