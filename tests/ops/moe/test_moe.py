"""The layer of experts."""

import functools

import pytest
import torch
import torch.nn.functional as F

import neve
from tests.support.accuracy import assert_within_bound
from tests.support.graphs import assert_same_bits_back_to_back, assert_same_bits_side_by_side, capture
from tests.support.memory import Embedded, assert_same_bits, poisoned, poisoned_allocations, with_peak_bytes
from tests.support.products import (
    BF16,
    FP8_BLOCKS,
    FP16,
    INT4,
    INT4_PAIRED,
    ROW,
    STREAMED_PAIRS,
    W4A8,
    Side,
    every_grouped_tiling,
    on,
    own_dtype,
)
from tests.support.rows import GATES, gated

PLAIN = Side(BF16), Side(BF16)
# Rows of whole lines in every format, which a few tokens with a residual need to be streamed.
STREAMED = {"hidden": 768, "width": 256}
FORMS = [
    PLAIN,
    (Side(FP16), Side(FP16)),
    FP8_BLOCKS,
    (Side("fp8", ROW), Side("fp8", (-1, -1))),
    (Side("int8", ROW), Side("int8", ROW)),
    (Side(BF16), Side("fp8", (128, 128))),
    (Side(FP16), INT4),
    (Side(BF16), INT4_PAIRED),
    *W4A8[::2],
    (Side(BF16), Side("mxfp4", packed=True)),
    (Side("mxfp8"), Side("mxfp4")),
]
every_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: f"{form[0]}-{form[1]}")


class Layer:
    def __init__(self, form=PLAIN, tokens=9, experts=8, hidden=288, width=160, top_k=3, where="cpu", **options):
        x, w = self.form = form
        self.x = x.of(torch.randn(tokens, hidden, device=where))
        self.up = w.of(
            torch.randn(experts, (1 + options.get("gated", True)) * width, hidden, device=where) / hidden**0.5
        )
        self.down = w.of(torch.randn(experts, hidden, width, device=where) / width**0.5)
        best = torch.randn(tokens, experts, device=where).topk(top_k)
        self.weights, self.ids, self.options, self.dtype = (
            best.values.softmax(-1),
            best.indices,
            options,
            own_dtype(x, w),
        )

    def with_biases(self):
        for name, weight in (("up_bias", self.up), ("down_bias", self.down)):
            self.options[name] = torch.randn(weight[1].shape[:2], device=self.ids.device).to(self.dtype)
        return self

    def with_addends(self, *names):
        for name in names:
            self.options[name] = torch.randn(self.x[1].shape[: 1 if name == "shared_gate" else 2]).to(self.dtype)
        return self

    def arguments(self, device):
        return on(device, (self.x[0], self.up[0], self.down[0], self.weights, self.ids))

    def run(self, device):
        out = Embedded(poisoned(self.x[1].shape, self.dtype, device))
        with poisoned_allocations():
            neve.moe(*self.arguments(device), **on(device, self.options), out=out.view)
        out.assert_guards_intact()
        return out.view.to(self.ids.device)

    def by_torch(self, dtype):
        """An expert at a time. In 16 bits, with activations that are quantised as x is if it is in plain 8 bits."""
        x, result, limit = self.x[1].to(dtype), torch.zeros_like(self.x[1], dtype=dtype), self.options.get("limit")
        for expert, weights in enumerate(zip(self.up[1], self.down[1], strict=True)):
            token, choice = torch.where(self.ids == expert)

            def product(rows, which, expert=expert, weights=weights):
                bias = self.options.get(("up_bias", "down_bias")[which])
                sums = rows.double() @ weights[which].to(dtype).double().T
                return (sums + (0 if bias is None else bias[expert])).to(dtype)

            sums, activation = product(x[token], 0), self.options.get("activation", "silu")
            if self.options.get("gated", True):
                hidden = gated(sums, activation, self.options.get("interleaved"), limit)
            else:
                hidden = GATES[activation](sums, 1)
            if dtype != torch.float64 and self.form[0].format in ("fp8", "int8"):
                hidden = self.form[0].of(hidden)[1]
            result.index_add_(0, token, product(hidden, 1) * self.weights[token, choice, None].to(dtype))
        shared, gate, residual = (self.options.get(name) for name in ("shared", "shared_gate", "residual"))
        if shared is not None:
            result += shared.to(dtype) * (1 if gate is None else gate.to(dtype).sigmoid()[:, None])
        return result if residual is None else result + residual.to(dtype)

    def check(self, device):
        result = self.run(device)
        assert_within_bound(result, self.by_torch(torch.float64), self.by_torch(self.dtype))
        return result


@pytest.mark.curated
@every_form
@pytest.mark.parametrize("tokens", [1, 9, 500])
def test_every_form_is_within_the_bound(device, form, tokens):
    Layer(form, tokens).with_biases().check(device)


@pytest.mark.curated
@pytest.mark.parametrize("form", [*STREAMED_PAIRS, FP8_BLOCKS], ids=lambda form: f"{form[0]}-{form[1]}")
def test_a_few_tokens_with_a_residual(device, form):
    Layer(form, 1, **STREAMED).with_biases().with_addends("residual").check(device)
    Layer(form, 2, experts=32, top_k=2, hidden=256, width=256).with_addends("shared", "shared_gate", "residual").check(
        device
    )


@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden"), [(1, 1, 40), (1, 1, 64), (1, 11, 1088), (1, 16, 64), (1, 17, 64), (40, 3, 72)]
)
def test_addends_and_ids_out_of_range(device, tokens, top_k, hidden):
    layer = Layer(
        tokens=tokens, experts=17, hidden=hidden, width=64, top_k=top_k, activation="gpt_oss", interleaved=True
    )
    layer.with_biases().with_addends("shared", "residual").check(device)
    layer.ids[0, 0], layer.weights[0, 0] = 17, torch.nan
    layer.with_addends("shared_gate").check(device)


@pytest.mark.parametrize("form", [PLAIN, FP8_BLOCKS, (Side(FP16), INT4)], ids=lambda form: f"{form[0]}-{form[1]}")
@pytest.mark.parametrize("tokens", [1, 60])
def test_ungated_experts(device, form, tokens):
    layer = Layer(form, tokens, hidden=256, width=256, gated=False, activation="relu2")
    layer.with_biases().with_addends("residual").check(device)


@pytest.mark.parametrize("tokens", [1, 30])
def test_the_result_may_replace_the_residual(device, tokens):
    layer = Layer(tokens=tokens, **STREAMED).with_addends("residual")
    expected, residual = layer.check(device), layer.options["residual"].to(device)
    assert neve.moe(*layer.arguments(device), residual=residual, out=residual) is residual
    assert_same_bits(residual, expected)


def test_with_a_residual_batch_invariant_keeps_a_tokens_bits(device):
    x, up, down, weights, ids = Layer(tokens=30, **STREAMED).arguments(device)
    whole = neve.moe(x, up, down, weights, ids, residual=x, batch_invariant=True)
    assert_same_bits(neve.moe(x[:1], up, down, weights[:1], ids[:1], residual=x[:1], batch_invariant=True), whole[:1])


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_layers_of_one_token_whose_kernels_overlap():
    (first, up, down, _, _), router = (
        Layer(tokens=1, experts=64, **STREAMED).arguments("cuda"),
        torch.randn(64, 768).to("cuda", BF16),
    )

    def chain(between):
        residual = first.clone()
        for _ in range(20):
            logits, x = neve.norm_linear(residual, None, router, out_dtype=torch.float32, return_normalized=True)
            between()
            choices = neve.moe_route(logits, 8)
            between()
            neve.moe(x, up, down, *choices, residual=residual, out=residual)
            between()
        return residual

    assert_same_bits_back_to_back(chain, 200)


@pytest.mark.parametrize("activation", GATES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("limit", [None, 0.7])
def test_activations(device, activation, interleaved, limit):
    Layer(width=72, activation=activation, interleaved=interleaved, limit=limit).with_biases().check(device)


@pytest.mark.gpu
@every_form
@pytest.mark.parametrize(("interleaved", "width"), [(False, 160), (True, 160), (False, 256)])
def test_every_tiling_gives_the_same_bits(gpu, patch_steps, form, interleaved, width):
    layer = Layer(form, 250, 4, width=width, interleaved=interleaved).with_biases()
    expected = layer.check(gpu)
    for _ in every_grouped_tiling(patch_steps):
        assert_same_bits(layer.run(gpu), expected)


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize("form", [PLAIN, FP8_BLOCKS, FORMS[-2], W4A8[0]], ids=str)
@pytest.mark.parametrize(
    ("tokens", "experts", "hidden", "width"), [(3000, 64, 2048, 768), (70, 32, 2880, 2880), (9000, 1024, 128, 64)]
)
def test_large_layers(form, tokens, experts, hidden, width):
    Layer(form, tokens, experts, hidden, width, 8, "cuda").check("cuda")


@every_form
def test_a_token_has_the_same_bits_alone(device, form):
    layer = Layer(form, 200).with_biases()
    values = torch.randn(200, 288)
    results = []
    for count in (200, 20, 1):
        layer.x, layer.weights, layer.ids = form[0].of(values[:count]), layer.weights[:count], layer.ids[:count]
        results.append(layer.run(device)[:1])
    assert_same_bits(results[1:], results[:1] * 2)


@pytest.mark.parametrize(
    "ids", [[[2, -1], [-1, -1], [7, 0]], [[8, 1], [8, 2**40], [3, 3]], [[3, 3]], [[-1, 8]]], ids=str
)
def test_ids_out_of_range_add_nothing_and_a_repeated_one_adds_twice(device, ids):
    layer = Layer(tokens=len(ids), top_k=2).with_biases()
    layer.ids = torch.tensor(ids)
    absent = (layer.ids < 0) | (layer.ids > 7)
    layer.weights[absent] = torch.nan
    assert (layer.check(device)[absent.all(1)] == 0).all() and layer.ids.tolist() == ids


@pytest.mark.parametrize("form", [PLAIN, FP8_BLOCKS], ids=str)
def test_unused_experts_may_have_weights_of_nan(device, form):
    for counts in ([0, 5, 0, 0, 130, 0], [0, 0, 0, 0, 0, 135]):
        layer = Layer(form, 135, 6, top_k=1)
        layer.ids = torch.arange(6).repeat_interleave(torch.tensor(counts))[torch.randperm(135), None]
        for weight, _ in (layer.up, layer.down):
            getattr(weight, "scale", weight)[torch.tensor(counts) == 0] = torch.nan
        layer.check(device)


@pytest.mark.parametrize("tokens", [1, 40])
def test_the_shares_of_expert_parallel_ranks_add_up(device, tokens):
    layer = Layer(tokens=tokens)
    (x, up, down, weights, ids), shares = layer.arguments(device), []
    for rank in range(2):
        local = torch.tensor([expert // 2 if expert % 2 == rank else -1 for expert in range(8)], device=device)
        shares.append(neve.moe(x, up[rank::2], down[rank::2], weights, ids, expert_map=local).cpu())
    assert_within_bound(shares[0] + shares[1], layer.by_torch(torch.float64), layer.by_torch(BF16))


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize("form", [PLAIN, FP8_BLOCKS], ids=str)
def test_a_graph_serves_any_routing_and_keeps_its_scratch(form):
    layer = Layer(form, 135, 6, top_k=1, where="cuda")
    graph, result = capture(lambda: neve.moe(*layer.arguments("cuda")))
    Layer(form, 5000, where="cuda").run("cuda")
    sevens = [torch.full([2**size], 7, device="cuda") for size in range(6, 20) for _ in range(8)]
    for expert in (5, -1, 1):
        layer.ids[5:] = expert
        graph.replay()
        assert_same_bits(result, layer.check("cuda"))
    assert all((seven == 7).all() for seven in sevens)


@pytest.mark.gpu
@pytest.mark.no_memcheck
@pytest.mark.parametrize("tokens", [1, 12])
def test_routing_and_weights_that_the_kernels_before_have_just_written(tokens):
    """The second product reads both while the first still runs, and so long before it may read the activation."""
    layer = Layer((Side(BF16), Side("fp8", (128, 128))), tokens, 16, 1024, 256, 4, "cuda")
    (x, up, down, *_), logits = layer.arguments("cuda"), torch.randn(8, tokens, 16, device="cuda")
    values = torch.randn(8, 16, 1024, 256, device="cuda", dtype=BF16)

    def layers(between):
        results = []
        for own_logits, own_values in zip(logits, values, strict=True):
            routing = neve.moe_route(own_logits, 4)
            neve.quantize(own_values, "fp8", block=(128, 128), out=down)
            between()
            results.append(neve.moe(x, up, down, *routing))
        return results

    assert_same_bits_back_to_back(layers, 20)


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_two_streams_at_once():
    layers = [Layer(tokens=tokens, hidden=1024, where="cuda") for tokens in (4, 600)]
    calls = [functools.partial(neve.moe, *layer.arguments("cuda")) for layer in layers]
    assert_same_bits_side_by_side(calls, [layer.run("cuda") for layer in layers], 100)


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_scratch_is_linear_in_tokens_times_top_k():
    arguments = Layer(tokens=500, experts=512, top_k=4, where="cuda").arguments("cuda")
    _, peak = with_peak_bytes(lambda: neve.moe(*arguments))
    assert peak < 1.25 * 500 * 4 * 2 * (288 + 160)


def test_what_is_refused():
    x, up, down, weights, ids = Layer().arguments("meta")
    for error, message, arguments, options in (
        (ValueError, r"w_up must have shape \[8, 320, 288\]", (x, up[:, :160], down, weights, ids), {}),
        (ValueError, r"weights must have shape \[9, 3\]", (x, up, down, weights[:, :2], ids), {}),
        (ValueError, r"down_bias must have shape \[8, 288\]", (x, up, down, weights, ids), {"down_bias": up[..., 0]}),
        (TypeError, "w_down must be bfloat16, like x", (x, up, down.half(), weights, ids), {}),
        (ValueError, "activation must be one of", (x, up, down, weights, ids), {"activation": "relu"}),
        (neve.UnsupportedError, "K is 12; .* for w_down", (x, up[:, :24], down[..., :12], weights, ids), {}),
    ):
        with pytest.raises(error, match=message):
            neve.moe(*arguments, **options)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("halves", [1, 2])
@pytest.mark.parametrize("tokens", [1, 300])
def test_nvfp4_experts_with_global_scales_of_their_own(device, tokens, halves, packed):
    """Each matrix, or half of one, is quantised alone, as checkpoints have them."""

    def experts(rows, columns, halves):
        parts = [
            neve.quantize(torch.randn(rows // halves, columns) * 2.0 ** -(3 + i % 5), "nvfp4")
            for i in range(4 * halves)
        ]
        data, scale = (
            torch.cat([getattr(x, name) for x in parts]).unflatten(0, (4, rows)) for name in ("data", "scale")
        )
        global_scale = torch.stack([x.global_scale for x in parts]).view(4, halves).squeeze(1)
        w = on(device, neve.Quantized(data, scale, format="nvfp4", global_scale=global_scale))
        values = torch.cat([neve.dequantize(x, dtype=torch.float32) for x in parts]).view(4, rows, columns)
        return neve.pack_weight(w) if packed else w, values.to(device)

    (w_up, up), (w_down, down) = experts(2 * 96, 128, halves), experts(128, 96, 1)
    assert torch.equal(neve.dequantize(w_up, dtype=torch.float32), up)
    x, ids = torch.randn(tokens, 128, device=device).bfloat16(), torch.randint(4, (tokens, 1), device=device)

    def layer(dtype):
        sums = (up[ids[:, 0]].to(dtype) @ x.to(dtype)[..., None])[..., 0]
        return sums, (down[ids[:, 0]].to(dtype) @ (F.silu(sums[:, :96]) * sums[:, 96:])[..., None])[..., 0]

    (exact_sums, exact), (plain_sums, plain) = layer(torch.float64), layer(BF16)
    for residual in (None, torch.zeros_like(x)):
        result = neve.moe(x, w_up, w_down, torch.ones(tokens, 1, device=device), ids, residual=residual)
        assert_within_bound(result, exact, plain)
    rows = torch.arange(tokens + 1, device=device)
    assert_within_bound(neve.grouped_linear(x, w_up, rows, weight_ids=ids[:, 0]), exact_sums, plain_sums)
    batched = neve.linear(x.expand(4, -1, -1), w_up)[ids[:, 0], rows[:-1]]
    assert_within_bound(batched, exact_sums, plain_sums)
