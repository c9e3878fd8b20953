"""Accepts drafted tokens so that what is emitted follows the target model's distribution."""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from neve.ops.sampling.filters import FILTER_NAMES, Filters, check_filters, check_logits, filters_of
from neve.ops.sampling.random import (
    COIN,
    RANDOM_NAMES,
    RESIDUAL_DRAW,
    VERIFICATION,
    Random,
    Randomness,
    check_randomness,
    randomness_of,
)
from neve.ops.sampling.reference import Filtered, invert
from neve.ops.sampling.steps import launch_sample, new_choices, row_variant
from neve.ops.speculative.build_draft_tree import check_parents, parent_range
from neve.ops.speculative.kernels import VERIFY_DRAFT
from neve.runtime.arrays import Allocation, Array
from neve.runtime.checks import INDICES, Outputs, check_dtype, check_shape
from neve.runtime.operator import Operator
from neve.runtime.ranges import PADDING, Range
from neve.runtime.records import A, Output, Rows, Strided
from neve.runtime.steps import Steps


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
    from_probs: bool = False,
    coins: Tensor | None = None,
    allowed: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Accepts a path through each request's drafted chain or tree, and draws one more token after it.

    Args:
        logits: `[requests, nodes, vocabulary]`, the target's after each node. Node 0 is the last verified token.
        draft_tokens: `[requests, nodes]`, or without the root's column, which is not read.
        parents: as in `build_draft_tree`. None is a chain.
        draft_probs: shaped like `logits`, or without the last node: what each node's children were drawn from,
            independently. With it this is rejection sampling. Without it any draft is sound.
        temperature, top_k, top_p, min_p, order: the target's settings, as in `sample`, for each request.
        seed, position, generator: the randomness, as in `sample`, for each request.
        from_probs: the rows are probabilities, which need not add up to 1. Those below 2^-126 count as masked.
        coins: float32 `[requests, nodes - 1]`, the uniform numbers that decide the drafted tokens under `draft_probs`.
        allowed: a grammar's mask as in `sample`, after each node: `[requests, nodes, ceil(vocabulary / 32)]`.

    Returns:
        `tokens` `[requests, nodes]`, `num_accepted` `[requests]` and `accepted_nodes` `[requests, nodes]`.
        `tokens[:, i]` follows node `accepted_nodes[:, i]`, and both end in -1.

    Raises:
        ValueError, TypeError: for a setting out of range, a tensor of the wrong shape, or a seed without a position.
        UnsupportedError: on a GPU, for float64, for probabilities that are not float32, or over 2^23 tokens.
    """
    filters = filters_of(logits, temperature, top_k, top_p, min_p, order, from_probs, False, allowed)
    random = randomness_of(logits, temperature, seed, position, generator)
    call = VerifyDraft(filters, random, logits, draft_tokens, parents, draft_probs, coins)
    tokens, num_accepted, accepted_nodes = _OPERATOR(call)
    return tokens, num_accepted, accepted_nodes


class VerifyDraft(NamedTuple, Generic[A]):
    filters: Filters[A]
    random: Randomness[A]
    logits: Rows[A]
    draft_tokens: Strided[A]
    parents: Strided[A] | None
    draft_probs: Rows[A] | None
    coins: Rows[A] | None
    tokens: Output[A] = None
    num_accepted: Output[A] = None
    accepted_nodes: Output[A] = None


def _check(call: VerifyDraft[Array], on_gpu: bool) -> Outputs:
    check_logits(call.logits, call.filters.from_probs, on_gpu, "requests", "nodes")
    requests, nodes, vocabulary = call.logits.shape
    if nodes == 0:
        raise ValueError("logits must have at least one node, the root")
    check_dtype(call.draft_tokens, INDICES)
    _check_nodes(call.draft_tokens, requests, nodes, (), "the root")
    if call.parents is not None:
        check_parents(call.parents, requests, nodes)
    if call.draft_probs is not None:
        check_dtype(call.draft_probs, ["float32"])
        _check_nodes(call.draft_probs, requests, nodes, (vocabulary,), "the last node")
    if call.coins is not None:
        if call.draft_probs is None:
            raise ValueError("coins are used only with draft_probs, which is None")
        check_dtype(call.coins, ["float32"])
        check_shape(call.coins, [requests, nodes - 1], "one for each node but the root")
    check_filters(call.filters, call.logits, requests, on_gpu)
    check_randomness(call.random, requests)
    path = Allocation([requests, nodes], "int64")
    return {"tokens": path, "num_accepted": Allocation([requests], "int64"), "accepted_nodes": path}


def _check_nodes(array: Array, requests: int, nodes: int, row: Sequence[int], spare: str) -> None:
    if array.shape != (requests, nodes, *row):
        check_shape(array, [requests, nodes - 1, *row], f"the nodes of logits; or {nodes} of them, with {spare}")


def _reference(call: VerifyDraft[Tensor]) -> None:
    filters, randomness, logits, draft_tokens, parents, draft_probs, coins, tokens, num_accepted, path = call
    requests, nodes, width = logits.shape
    filtered = Filtered(logits.flatten(0, 1), filters, nodes)
    random = Random.of_requests(requests, nodes, randomness, VERIFICATION)
    targets, drawn = filtered.probabilities().view(logits.shape), filtered.draw(random).view(requests, nodes)
    drawn_coins, last_draws = random.fractions(COIN, RESIDUAL_DRAW)[0].view(requests, nodes, 2).unbind(-1)
    coins = drawn_coins[:, 1:] if coins is None else coins.nan_to_num(0).clamp(min=0)

    every, node = torch.arange(requests), torch.zeros(requests, dtype=torch.int64)
    left, rejected = targets[:, 0], torch.zeros(requests, dtype=torch.bool)
    tokens.fill_(-1)
    num_accepted.zero_()
    path.fill_(-1)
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


def _steps(call: VerifyDraft[Array], steps: Steps) -> None:
    logits, choices = call.logits, new_choices(call.logits, call.filters, steps)
    describes = call.draft_probs is not None
    launch_sample(logits, call.filters, steps, call.random, choices=choices, stream=VERIFICATION, describes=describes)
    steps.launch(
        VERIFY_DRAFT, row_variant(logits, call.filters), logits=logits, allowed=call.filters.allowed, choices=choices,
        draft_tokens=call.draft_tokens, parents=call.parents, draft_probs=call.draft_probs, coins=call.coins,
        **call.random._asdict(), tokens=call.tokens, num_accepted=call.num_accepted, accepted_nodes=call.accepted_nodes,
        stream=VERIFICATION,
    )  # fmt: skip


def _ranges(call: VerifyDraft[Tensor]) -> Iterator[Range]:
    yield from parent_range(call.parents)
    yield Range("draft_tokens", call.draft_tokens, PADDING, call.logits.shape[-1] - 1)


_OPERATOR = Operator(
    "verify_draft", VerifyDraft, check=_check, reference=_reference, steps=_steps, names=FILTER_NAMES | RANDOM_NAMES,
    ranges=_ranges,
)  # fmt: skip
