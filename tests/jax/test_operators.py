"""neve.jax on one device, against the float64 oracle of the torch tests."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
import torch

import neve
import neve.jax
from neve.compat import flash_attn_jax
from neve.jax import local, ring
from neve.ops.attention.call import Inputs, Options, settle_constants
from tests.support.batches import Batch, assert_unattended
from tests.support.gradients import assert_gradients_match, draw_cotangents
from tests.support.jax_arrays import results_and_gradients, to_jax, to_torch
from tests.support.memory import assert_same_bits

BF16 = torch.bfloat16


def check(batch, arguments, *, gap=0, deterministic=False, mask=None, **options):
    operator = neve.jax.attention if arguments["q"].dim() == 4 else neve.jax.ragged_attention
    cotangents = draw_cotangents(batch, with_lse=True)
    given = to_jax(options | ({} if mask is None else {"mask": mask}))
    results, gradients = to_torch(
        results_and_gradients(operator, *to_jax((arguments, cotangents)), deterministic=deterministic, **given)
    )
    masks = None if mask is None else mask[(None,) * (4 - mask.dim())].expand(len(batch.q), -1, -1, -1)
    batch.assert_matches(*results, masks=masks, **options)
    assert_gradients_match(batch, cotangents, *gradients, gap=gap, masks=masks, **options)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {}),
        ({"dtype": torch.float16, "width": 64}, {"causal": False, "scale": 0.2, "deterministic": True}),
        ({"width": 192, "v_width": 128}, {"window": (40, 9), "causal": False}),
        ({"width": 256}, {"softcap": 4.0, "sinks": torch.arange(4.0), "alibi_slopes": torch.full((2, 4), 0.125)}),
        ({}, {"mask": torch.arange(140) % 3 > 0}),
        ({}, {"mask": (torch.arange(4 * 150 * 140) % 7).view(4, 150, 140).to(BF16)}),
    ],
)
def test_dense(platform, sizes, options):
    batch = Batch.random("cpu", [140] * 2, [150] * 2, heads=(4, 2), **sizes)
    check(batch, batch.dense(), **options)


@pytest.mark.parametrize("options", [{}, {"deterministic": True, "causal": False}, {"sinks": torch.arange(4.0)}])
def test_ragged_with_empty_requests_and_rows_that_see_no_key(platform, options):
    batch = Batch.random("cpu", [0, 5, 140, 0, 30], [3, 0, 140, 0, 60], heads=(4, 1), width=64)
    check(batch, batch.ragged(gap=3), gap=3, **options)


@pytest.mark.parametrize(
    ("q_lens", "cache_dtype", "layout", "options"),
    [
        (None, None, {}, {}),
        ([1, 40, 0, 3], None, {"flat": True}, {"window": (50, None), "sinks": torch.arange(8.0)}),
        ([1, 40, 0, 3], torch.float8_e4m3fn, {}, {"k_scale": torch.tensor([0.5, 2.0]), "v_scale": 0.25}),
    ],
)
def test_paged(platform, q_lens, cache_dtype, layout, options):
    batch = Batch.random("cpu", [200, 90, 0, 3], q_lens, cache_dtype=cache_dtype)
    results = neve.jax.paged_attention(**to_jax(batch.paged(**layout) | options), return_lse=True)
    batch.assert_matches(*to_torch(results), **options)


def test_a_tree_mask_and_rows_that_no_request_owns(platform):
    batch = Batch.random("cpu", [50], [3])
    arguments, tree = batch.paged(), torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1], [1, 1, 1]]).bool()
    arguments["q"] = torch.cat([arguments["q"], arguments["q"][:1] * torch.nan])
    out, lse = to_torch(neve.jax.paged_attention(**to_jax(arguments | {"tree_mask": tree}), return_lse=True))
    batch.assert_matches(out[:3], lse[:3], masks=[torch.cat([torch.ones(3, 47).bool(), tree[:3]], 1)])
    assert_unattended(out[3:], lse[3:])


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_nothing_to_attend_to(platform, batch, queries, keys):
    q, k = (jnp.ones((batch, size, 2, 64), jnp.bfloat16) for size in (queries, keys))
    (out, lse), gradients = results_and_gradients(
        neve.jax.attention, {"q": q, "k": k, "v": k}, (q, jnp.ones(q.shape[:3]))
    )
    assert_unattended(*to_torch((out, lse)))
    assert_same_bits(to_torch(gradients), to_torch([0 * q, 0 * k, 0 * k]))


@pytest.mark.parametrize("with_sinks", [False, True])
def test_jit_vmap_and_grad_compose(platform, with_sinks):
    q, k, v = to_jax(list(Batch.random("cpu", [20] * 6, [20] * 6, width=64).dense().values()))
    q, k, v = q.reshape(3, 2, *q.shape[1:]), k[:2], v.reshape(2, 3, *v.shape[1:])
    sinks = jnp.arange(24.0).reshape(3, 8) / 8 if with_sinks else None

    def loss(q, v, sinks):
        out = neve.jax.attention(q, k, v, sinks=sinks, causal=True, deterministic=True, batch_invariant=True)
        return jnp.square(out.astype(jnp.float32)).sum()

    gradient = jax.grad(loss, (0, 1))
    alone = jax.jit(gradient)
    expected = [alone(q[i], v[:, i], sinks[i] if with_sinks else None) for i in range(3)]
    dq, dv = map(jnp.stack, zip(*expected, strict=True))
    torch.testing.assert_close(*to_torch([jax.jit(jax.vmap(gradient, (0, 1, 0)))(q, v, sinks)[1], dv]))
    summed = jax.grad(lambda q: jax.vmap(jax.checkpoint(loss), (0, 1, 0))(q, v, sinks).sum())
    torch.testing.assert_close(*to_torch([jax.jit(summed)(q), dq]), atol=1e-4, rtol=2**-7)


@pytest.mark.parametrize("causal", [False, True])
def test_the_ring_over_a_mapped_axis(platform, causal):
    """`vmap` gives the collectives an axis on one device, so that they also run with the kernels."""
    batch = Batch.random("cpu", [3 * 70], [3 * 70], heads=(4, 2), width=64)
    cotangents, constants = draw_cotangents(batch, with_lse=True), settle_constants(Options(causal), 64)

    def both_passes(parts):
        x = Inputs(*(part[None] for part in parts[:3]))
        results = ring.attend(x, constants, "ring")
        return *results, *ring.differentiate(x, constants, (*results, *(x[None] for x in parts[3:])), "ring")

    parts = [x.reshape(3, 70, *x.shape[1:]) for x in to_jax([*batch.q, *batch.k, *batch.v, *cotangents])]
    with pytest.MonkeyPatch.context() as patch:
        for name, arrays in (("attend", (0,)), ("differentiate", (0, 2))):
            patch.setattr(local, name, functools.partial(one_at_a_time, getattr(local, name), arrays))
        found = [x.flatten(0, 2) for x in to_torch(jax.vmap(both_passes, axis_name="ring")(parts))]
    batch.assert_matches(*found[:2], causal=causal)
    assert_gradients_match(batch, cotangents, *found[2:], causal=causal)


def one_at_a_time(function, positions, *arguments):
    def call(arrays):
        return function(*(arrays.get(i, argument) for i, argument in enumerate(arguments)))

    return jax.custom_batching.sequential_vmap(call)({i: arguments[i] for i in positions})


@pytest.mark.gpu
@pytest.mark.parametrize("platform", ["gpu"], indirect=True)
def test_both_frameworks_give_the_same_bits(platform):
    batch = Batch.random("cpu", [300] * 2, [300] * 2)
    operands = [x.cuda().requires_grad_() for x in batch.dense().values()]
    out = neve.attention(*operands, causal=True, deterministic=True)
    expected = [out.detach(), *torch.autograd.grad(out, operands, out.detach())]
    attend = functools.partial(neve.jax.attention, causal=True, deterministic=True)
    out, pull_back = jax.vjp(attend, *to_jax(list(batch.dense().values())))
    assert_same_bits(to_torch([out, *pull_back(out)]), expected)


def test_bad_arguments_are_named(platform):
    q = jnp.ones((1, 4, 2, 64), jnp.bfloat16)
    with pytest.raises(ValueError, match="q has head dim 64, but k has 32"):
        neve.jax.attention(q, q[..., :32], q)
    with pytest.raises(TypeError, match="v must be an array, not str"):
        neve.jax.attention(q, q, "text")
    with pytest.raises(ValueError, match="each side of window must be at least 0"):
        neve.jax.attention(q, q, q, window=(-1, 0))
    with pytest.raises(neve.UnsupportedError, match="no gradient for mask"):
        jax.grad(lambda mask: neve.jax.attention(q, q, q, mask=mask).sum())(jnp.zeros((4, 4)))
    with pytest.raises(neve.UnsupportedError, match="paged_attention has no gradient"):
        jax.grad(lambda x: neve.jax.paged_attention(x, q, q, jnp.zeros((4, 1), int), jnp.ones(4, int)).sum())(q[0])


def test_flash_attn_jax(platform):
    def check_adapter(batch, call, operands, gap=0, **options):
        cotangents = draw_cotangents(batch)
        out, pull_back = jax.vjp(call, *to_jax([operands[name] for name in "qkv"]))
        gradients = pull_back(to_jax(cotangents[0]).reshape(out.shape))
        assert_gradients_match(batch, cotangents, *to_torch(gradients), gap=gap, **options)

    batch = Batch.random("cpu", [50] * 2, [30] * 2, width=59)
    dense = functools.partial(flash_attn_jax.flash_mha, window_size=(9, -1))
    check_adapter(batch, dense, batch.dense(), causal=False, window=(9, None))
    batch = Batch.random("cpu", [50, 7], [30, 9], width=59)
    packed = to_jax(batch.ragged(gap=2))
    lengths = {"seqlens_q": packed["q_offsets"], "seqlens_k": packed["kv_offsets"], "seqused_k": packed["kv_lens"]}
    varlen = functools.partial(flash_attn_jax.flash_mha_varlen, **lengths, softmax_scale=0.1, is_causal=True)
    check_adapter(batch, varlen, batch.ragged(gap=2), gap=2, scale=0.1)


def test_it_stands_in_for_flash_attn_jax_without_torch(platform):
    program = f"""
import sys
sys.modules["torch"] = None
import jax, jax.numpy as jnp
from flash_attn_jax import flash_mha
v = jax.device_put(jnp.arange(4, dtype=jnp.float16).repeat(64).reshape(1, 4, 1, 64), jax.devices("{platform}")[0])
print(flash_mha(0 * v, v, v, is_causal=True)[0, :, 0, 0].tolist())
"""
    printed = subprocess.check_output([sys.executable, "-m", "neve", "run", sys.executable, "-c", program], text=True)
    assert printed.strip() == "[0.0, 0.5, 1.0, 1.5]"


def test_the_gradients_of_rows_whose_every_key_has_the_lowest_bias(platform):
    batch, mask = Batch.random("cpu", [40], [40]), torch.zeros(40, 40)
    mask[:9] = -1e38
    cotangents = draw_cotangents(batch)
    given = to_jax((batch.dense(), cotangents))
    _, gradients = to_torch(results_and_gradients(neve.jax.attention, *given, mask=to_jax(mask), causal=False))
    assert_gradients_match(batch, cotangents, *gradients, masks=[mask], causal=False)
