"""Inputs for the recurrent layers, and their recurrences written apart from neve's references."""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import neve
from tests.support.accuracy import assert_within_bound
from tests.support.memory import poisoned_allocations

RULES = ("delta", "channel_delta", "scan")
BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


@dataclass(frozen=True)
class Layer:
    """A scan's C, B, x and dt are q, k, v and g. States are `[slots, heads, Dk, Dv]` for every rule."""

    rule: str
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    a_log: Tensor | None
    dt_bias: Tensor | None
    skip: Tensor

    def tokens(self, first, end):
        return replace(self, **{name: getattr(self, name)[first:end] for name in ("q", "k", "v", "g", "beta")})

    def gates(self):
        """The log of the decay and beta, in float64."""
        g, beta = self.g.double(), self.beta.double()
        if self.a_log is None:
            return g, beta
        step = torch.log1p((g + self.dt_bias.double()).exp())
        rates = self.a_log.double().exp().view(-1, *[1] * (g.dim() - 2))
        return -rates * step, step if self.rule == "scan" else 1 / (1 + (-beta).exp())

    def with_final_gates(self, dtype=FP32):
        g, beta = self.gates()
        return replace(self, g=g.to(dtype), beta=beta.to(dtype), a_log=None, dt_bias=None)

    def draw_states(self, slots, dtype=FP32):
        return (torch.randn(slots, self.v.shape[1], self.k.shape[2], self.v.shape[2]) / 4).to(dtype)

    def run(self, states, slots, **options):
        """On the device of `states`."""
        on = {name: x.to(states.device) if isinstance(x, Tensor) else x for name, x in (vars(self) | options).items()}
        options, slots = {name: on[name] for name in [*options, "dt_bias"]}, slots.to(states.device)
        with poisoned_allocations():
            if self.rule == "scan":
                rows = on["v"], on["g"], on["a_log"], on["k"], on["q"]
                return neve.selective_scan_(*rows, states.mT, slots, d=on["skip"], **options)
            rows = on["q"], on["k"], on["v"], on["g"], on["beta"]
            return neve.gated_delta_rule_(*rows, states, slots, a_log=on["a_log"], **options)

    def recur(self, state, dtype, kept=1):
        """One request's results and last few states. Products are in `dtype`, and the state in at least float32."""
        wide, group = torch.promote_types(dtype, FP32), self.v.shape[1] // self.k.shape[1]
        q, k = (x.to(wide).repeat_interleave(group, 1) for x in (self.q, self.k))
        if self.rule != "scan":
            q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
            q = q / q.shape[2] ** 0.5
        g, beta = self.gates()
        decays, beta = g.exp().to(wide).view(*beta.shape, -1, 1), beta.to(wide)[..., None, None]

        def rounded(x):
            return x.to(dtype).to(wide)

        q, k, v = (rounded(x)[:, :, None] for x in (q, k, self.v))
        state, out, states = state.to(wide), torch.empty(v.shape, dtype=wide), []
        for token in range(len(v)):
            state = state * decays[token]
            missing = v[token] if self.rule == "scan" else rounded(v[token] - rounded(k[token] @ rounded(state)))
            state = torch.baddbmm(state, k[token].mT, rounded(beta[token] * missing))
            out[token] = rounded(q[token] @ rounded(state))
            states = [*states, state][-kept:]
        skipped = self.skip.to(wide)[:, None] * v[:, :, 0] if self.rule == "scan" else 0
        return (out[:, :, 0] + skipped).to(dtype), torch.stack(states)

    def assert_matches(self, out, last_states, initial_state):
        """Each head is judged alone, as their decays, and so their sizes, differ. `out` may be None."""
        dtype = self.v.dtype
        exact, plain = (self.recur(initial_state, each, len(last_states)) for each in (FP64, dtype))
        for actual, of_exact, of_plain in zip((out, last_states), exact, plain, strict=True):
            for head in range(self.v.shape[1]) if actual is not None else ():
                # Sums in another order, and a GPU's exp, may cost float32 a few more units in the last place.
                slack = 8 * torch.finfo(FP32).eps * of_exact[:, head].abs().max()
                assert_within_bound(
                    actual[:, head].to("cpu", dtype), of_exact[:, head], of_plain[:, head].to(dtype), slack
                )


def draw_layer(rule, tokens, *, heads=4, key_heads=2, key_dim=128, value_dim=128, dtype=BF16):
    """As in a model: q, k and v are slices of one row, keys lean one way, and the heads' decays are far apart."""
    widths = [key_heads * key_dim] * 2 + [heads * value_dim]
    rows = torch.nn.functional.silu(torch.randn(tokens, sum(widths))).to(dtype).split(widths, 1)
    q, k, v = (x.unflatten(1, (count, -1)) for x, count in zip(rows, (key_heads, key_heads, heads), strict=True))
    decays = (heads, key_dim) if rule == "channel_delta" else (heads,)
    g, beta = torch.randn(tokens, *decays).to(dtype), (2 * torch.randn(tokens, heads)).to(dtype)
    return Layer(rule, q, k, v, g, beta, torch.linspace(-6, 1, heads), torch.randn(decays), torch.randn(heads))


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def assert_batch_matches(layer, lengths, device, *, states=None, **options):
    """Runs requests of these lengths from shuffled slots, and judges each one and the rest of the pool."""
    before = layer.draw_states(len(lengths) + 2) if states is None else states
    after, slots, offsets = (
        before.to(device, copy=True),
        torch.randperm(len(before))[: len(lengths)],
        offsets_of(lengths),
    )
    out = layer.run(after, slots, q_offsets=offsets, **options).cpu()
    after, untouched = after.cpu(), torch.ones(len(before), dtype=torch.bool)
    for slot, (first, end) in zip(slots, itertools.pairwise(offsets.tolist()), strict=True):
        if end > first:
            layer.tokens(first, end).assert_matches(out[first:end], after[slot, None], before[slot])
            untouched[slot] = False
    assert torch.equal(after[untouched], before[untouched])
