"""Accepts drafted tokens so that what is emitted follows the target model's distribution."""

from typing import Any

import torch
from torch import Tensor

from neve.ops.sampling import rules
from neve.ops.sampling.launch import draw_key, find_sampler, new_choices, row_variant, split_filters
from neve.ops.sampling.random import COIN, RESIDUAL_DRAW, VERIFICATION, Random
from neve.ops.sampling.reference import Filtered, invert, per_row
from neve.ops.speculative.kernels import VERIFY_DRAFT
from neve.ops.speculative.rules import plan_verify
from neve.runtime.launch import find_launch
from neve.runtime.operator import Function, Operator


def verify_draft(
    logits: Tensor,
    draft_tokens: Tensor,
    *,
    parents: Tensor | None = None,
    draft_probs: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    order: str = "top_k_first",
    seed: Tensor | None = None,
    position: int | Tensor | None = None,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `tokens` `[requests, nodes]`, `num_accepted` `[requests]` and `accepted_nodes` `[requests, nodes]`.

    A request emits its accepted tokens and one more. `tokens[:, i]` follows node `accepted_nodes[:, i]`, and both
    end in -1. The filters and the randomness are those of `sample`, for each request.

    Args:
        logits: `[requests, nodes, vocabulary]`, the target's after each node. Node 0 is the last verified token.
        draft_tokens: `[requests, nodes]`, or without the root's column, which is not read.
        parents: as in `build_draft_tree`. None is a chain.
        draft_probs: shaped like `logits`, or without the last node: what each node's children were drawn from,
            independently. Without it any draft is sound.
    """
    filters = temperature, top_k, top_p, min_p
    return _run(logits, draft_tokens, parents, draft_probs, None, False, filters, order, seed, position, generator)


def verify_chain(
    target_probs: Tensor, draft_tokens: Tensor, draft_probs: Tensor, *, coins: Tensor | None = None,
    seed: Tensor | None = None, position: Tensor | None = None, generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """For the peers' interfaces: from probabilities, and perhaps with a uniform number for each drafted token."""
    filters, order = (1.0, None, None, None), rules.ORDERS[0]
    return _run(target_probs, draft_tokens, None, draft_probs, coins, True, filters, order, seed, position, generator)


def _run(
    logits: Tensor, draft_tokens: Tensor, parents: Any, draft_probs: Any, coins: Any, probs: bool,
    filters: tuple[Any, ...], order: str, seed: Any, position: Any, generator: torch.Generator | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    (tensors, constants), key = split_filters(*filters), draw_key(logits, filters[0], seed, generator)
    (positions,), (position,) = split_filters(position)
    given = [logits, draft_tokens, parents, draft_probs, coins, *tensors, seed, positions, key, None, None, None]
    *_, tokens, num_accepted, accepted_nodes = _OPERATOR.run(given, (probs, position, *constants, order))
    return tokens, num_accepted, accepted_nodes


def _reference(logits: Tensor, draft_tokens: Tensor, parents: Any, draft_probs: Any, coins: Any, *rest: Any) -> None:
    filters, randomness, (tokens, num_accepted, path), constants = rest[:4], rest[4:7], rest[7:10], rest[10:14]
    (requests, nodes, width), (order, position, probs) = logits.shape, rest[14:]
    randomness = randomness[0], position if randomness[1] is None else randomness[1], randomness[2]
    settings = [x.repeat_interleave(nodes) for x in per_row(filters, constants, requests)]
    filtered = Filtered(logits.flatten(0, 1), settings, order, probs)
    random = Random.of_requests(requests, nodes, randomness, VERIFICATION)
    targets, drawn = filtered.probabilities().view(logits.shape), filtered.draw(random).view(requests, nodes)
    own_coins, last_draws = random.fractions(COIN, RESIDUAL_DRAW)[0].view(requests, nodes, 2).unbind(-1)
    coins = own_coins[:, 1:] if coins is None else coins.nan_to_num(0).clamp(min=0)

    every, node = torch.arange(requests), torch.zeros(requests, dtype=torch.int64)
    left, rejected = targets[:, 0], torch.zeros(requests, dtype=torch.bool)
    tokens.fill_(-1), num_accepted.zero_(), path.fill_(-1)
    for child in range(1, nodes):
        token = draft_tokens[:, child - nodes].long()
        tried = (node == (child - 1 if parents is None else parents[..., child])) & (token >= 0) & (token < width)
        tried &= filtered.valid.view(requests, nodes)[every, node]
        if draft_probs is None:
            accepted = tried & (token == drawn[every, node])
        else:
            drafted, at = draft_probs[every, node].nan_to_num(0).clamp(0, 1), (every, token.clamp(0, width - 1))
            accepted = tried & (coins[:, child - 1] * drafted[at] < left[at])
            residual = (left - drafted).clamp(min=0)
            left = (residual / residual.sum(-1, keepdim=True)).nan_to_num(0).where((tried & ~accepted)[:, None], left)
            rejected = (rejected | tried) & ~accepted
        tokens[every, num_accepted], path[every, num_accepted] = token, node
        num_accepted += accepted
        node, left = node.where(~accepted, child), left.where(~accepted[:, None], targets[:, child])
    last = invert(left, last_draws[every, node, None])[:, 0].where(rejected & (left.sum(-1) > 0), drawn[every, node])
    tokens[every, num_accepted], path[every, num_accepted] = last, node


def _find(logits: Tensor, *arguments: Any) -> Function:
    sampler = find_sampler(logits, arguments[-1])
    verify = find_launch(VERIFY_DRAFT, logits.get_device(), **row_variant(logits, arguments[-1])).function

    def launch(logits: Tensor, *arguments: Any) -> None:
        draft, filters, randomness, outputs = arguments[:4], arguments[4:8], arguments[8:11], arguments[11:14]
        choices, inputs, describes = new_choices(logits), (None, *filters, *randomness), draft[2] is not None
        sampler(logits, inputs, arguments[14:-1], choices=choices, stream=VERIFICATION, describes=describes)
        verify(logits, choices, *draft, *randomness, *outputs, arguments[-2], VERIFICATION)

    return launch


_OPERATOR = Operator(
    "verify_draft",
    inputs=("logits", "draft_tokens", "parents", "draft_probs", "coins", *rules.FILTERS, *rules.RANDOMNESS),
    outputs=("tokens", "num_accepted", "accepted_nodes"),
    required=("logits", "draft_tokens"),
    strided=("draft_tokens", "parents", *rules.FILTERS, *rules.RANDOMNESS),
    constants=rules.FILTER_CONSTANTS,
    plan=plan_verify,
    reference=_reference,
    find=_find,
)
