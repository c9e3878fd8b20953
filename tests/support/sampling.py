"""An independent account of the filters, and a test of distributions."""

import numpy as np
import torch

ORDERS = ["top_k_first", "min_p_first", "joint"]


def kept_ids(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, order="top_k_first", keeps_ties=False):
    """The likeliest first. One filter after another shortens a list, and what is left is renormalised."""
    values = logits.double().cpu().numpy()
    ids = np.lexsort((np.arange(len(values)), -values))[: (values > -np.inf).sum()]
    if temperature == 0:
        return ids[:1]

    def probabilities(ids):
        weights = np.exp((values[ids] - values.max()) / temperature)
        return weights / weights.sum()

    def first(count, ids):
        return ids[values[ids] >= values[ids[:count][-1]]] if keeps_ties else ids[:count]

    filters = {
        "k": lambda ids: first(top_k, ids) if top_k > 0 else ids,
        "p": lambda ids: first(1 + (probabilities(ids).cumsum() < top_p).sum(), ids) if top_p < 1 else ids,
        "m": lambda ids: ids[probabilities(ids) >= min_p * probabilities(ids)[0]],
    }
    if order == "joint":
        return min((keep(ids) for keep in filters.values()), key=len)
    for name in "kpm" if order == "top_k_first" else "mkp":
        ids = filters[name](ids)
    return ids


def expected_probs(logits, **filters):
    ids = torch.from_numpy(kept_ids(logits, **filters))
    kept = (logits.double().cpu()[ids] / (filters.get("temperature") or 1)).softmax(0)
    return torch.zeros(len(logits), dtype=torch.float64).index_put_((ids,), kept)


def top_p_between_tokens(logits, top_p, **filters):
    """Near `top_p`, but in the middle of a token's share, where no rounding decides."""
    order = filters.get("order", "top_k_first")
    before = {"top_k_first": ["top_k"], "min_p_first": ["top_k", "min_p"], "joint": []}[order]
    counted = {name: value for name, value in filters.items() if name in ("temperature", *before)}
    shares = expected_probs(logits, **counted).sort(descending=True).values
    crossing = (shares.cumsum(0) < top_p).sum()
    return (shares.cumsum(0)[crossing] - shares[crossing] / 2).item()


def follows(ids, probs):
    """Whether Pearson's test passes at 1e-4. Rare tokens are pooled, in their order, until a pool expects 20 draws."""
    expected, observed = probs.double().cpu() * ids.numel(), ids.cpu().flatten().bincount(minlength=len(probs)).double()
    if observed[expected == 0].any():
        return False
    order = expected.argsort(descending=True)[: (expected > 0).sum()]
    before = expected[order].cumsum(0) - expected[order]
    pools = (before.clamp(max=ids.numel() - 20) // 20).unique(return_inverse=True)[1]
    expected, observed = (pools.bincount(x[order]) for x in (expected, observed))
    statistic = ((observed - expected).square() / expected).sum()
    return (
        len(expected) == 1 or torch.special.gammaincc(statistic.new_tensor(len(expected) - 1) / 2, statistic / 2) > 1e-4
    )


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
