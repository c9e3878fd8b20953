"""The gradients of a batch, by autograd through the oracle."""

import itertools

import torch

from tests.support.accuracy import assert_within_bound
from tests.support.batches import dense_attention


def draw_cotangents(batch, *, with_lse=False):
    """Those of the packed output and LSE."""
    q, generator = torch.cat(batch.q), torch.Generator().manual_seed(5)
    d_out = torch.randn(*q.shape[:2], batch.v[0].shape[2], generator=generator).to(q)
    return d_out, torch.randn(q.shape[:2], generator=generator).to(q.device) * with_lse


def oracle_gradients(batch, cotangents, dtype, *, masks=None, alibi_slopes=None, sinks=None, **options):
    """Each request's dq, dk and dv, and the sinks'."""
    lengths = [len(q) for q in batch.q]
    sinks = None if sinks is None else sinks.detach().to(dtype).requires_grad_()
    found = []
    for i, (d_out, d_lse) in enumerate(zip(*(x.split(lengths) for x in cotangents), strict=True)):
        operands = [x[i].detach().to(dtype).requires_grad_() for x in (batch.q, batch.k, batch.v)]
        slopes = None if alibi_slopes is None else alibi_slopes.expand(len(lengths), -1)[i]
        mask = None if masks is None else masks[i]
        out, lse = dense_attention(*operands, dtype, mask=mask, alibi_slopes=slopes, sinks=sinks, **options)
        torch.autograd.backward([out, lse], [d_out.to(dtype), d_lse.to(dtype)])
        found.append([x.grad for x in operands])
    return found, None if sinks is None else sinks.grad


def assert_gradients_match(batch, cotangents, dq, dk, dv, d_sinks=None, *, gap=0, **options):
    """The gradients are packed, and `gap` rows follow each request's keys."""
    exact, exact_sinks = oracle_gradients(batch, cotangents, torch.float64, **options)
    plain, plain_sinks = oracle_gradients(batch, cotangents, dq.dtype, **options)
    ours = [dq.flatten(0, -3).split([len(q) for q in batch.q])]
    for gradient in (dk, dv):
        parts = gradient.flatten(0, -3).split(list(itertools.chain(*((len(k), gap) for k in batch.k))))
        assert all((unused == 0).all() for unused in parts[1::2])
        ours.append(parts[::2])
    for i, j in itertools.product(range(len(batch.q)), range(3)):
        # With one key to a row dS is 0, and so is the bound. The kernels find it as dO . v - dO . out, in float32.
        is_cancelled = j < 2 and exact[i][j].numel() > 0 and exact[i][j].abs().max() < 1e-12
        floor = _rounding_of_ds(batch, cotangents[0], i, options.get("scale")) if is_cancelled else 0
        assert_within_bound(ours[j][i], exact[i][j], plain[i][j], slack=floor)
    if d_sinks is not None:
        assert_within_bound(d_sinks.to(dq.dtype), exact_sinks, plain_sinks)


def _rounding_of_ds(batch, d_out, request, scale):
    """What a unit in the last place of each dO . v leaves in dq or dk, as a root of the sum of squares."""
    q, k, v = (x[request].double() for x in (batch.q, batch.k, batch.v))
    if len(q) == 0 or len(k) == 0:
        return 0
    d_out = d_out.split([len(own) for own in batch.q])[request].double()
    units = torch.finfo(torch.float32).eps * d_out.norm() * v.norm(dim=-1).max()
    return units * max(q.std(), k.std()) * abs(q.shape[-1] ** -0.5 if scale is None else scale)
