"""Verifies EAGLE's tree of drafted tokens in SGLang's buffers."""

from typing import Any, Generic, NamedTuple

from torch import Tensor

from neve.ops.extras.eagle_links import Tree, check_links
from neve.ops.extras.kernels import EAGLE_VERIFY
from neve.ops.sampling.filters import check_logits
from neve.ops.sampling.reference import invert
from neve.runtime.arrays import Array
from neve.runtime.checks import INDICES, SMALLEST_NORMAL, Outputs, as_float, check_axes, check_dtype, check_shape
from neve.runtime.operator import Operator
from neve.runtime.records import A, Rows, Updated
from neve.runtime.steps import Steps


def verify_greedy_(
    candidates: Tensor, tree: Tree, target_tokens: Tensor, predicts: Tensor, path: Tensor, num_accepted: Tensor
) -> None:
    """Steps to the first child that is the target's token, until there is none.

    For each node on the way, `predicts` gets the token after it, at its flat id, and `path` gets that id.
    """
    _OPERATOR(EagleVerify(candidates, *tree, predicts, path, num_accepted, target_tokens))


def sample_target_only_(
    candidates: Tensor, tree: Tree, target_probs: Tensor, coins: Tensor, predicts: Tensor, path: Tensor,
    rejected_probs: Tensor, num_accepted: Tensor, *, last_coins: Tensor | None = None, single_threshold: float = 1.0,
    sum_threshold: float = 1.0,
) -> None:  # fmt: skip
    """Like `verify_greedy_`, but a node's children share its coin's range by their target probabilities.

    A rejected child's probability goes to `rejected_probs`, which starts as zeros, and the last token is drawn from
    the rest. Without `last_coins` that draw uses what the rejections left of the node's coin, so it is not biased.
    """
    threshold = max(as_float("sum_threshold", sum_threshold, low=0), SMALLEST_NORMAL)
    _OPERATOR(
        EagleVerify(
            candidates, *tree, predicts, path, num_accepted, None, target_probs, coins, last_coins, rejected_probs,
            single_threshold, threshold,
        )
    )  # fmt: skip


class EagleVerify(NamedTuple, Generic[A]):
    candidates: Rows[A]
    flat_ids: Rows[A]
    first_child: Rows[A]
    next_sibling: Rows[A]
    predicts: Updated[A]
    path: Updated[A]
    num_accepted: Updated[A]
    target_tokens: Rows[A] | None
    target_probs: Rows[A] | None = None
    coins: Rows[A] | None = None
    last_coins: Rows[A] | None = None
    rejected_probs: Updated[A] | None = None
    single_threshold: float = 1.0
    sum_threshold: float = 1.0


def _check(call: EagleVerify[Array], on_gpu: bool) -> Outputs:
    requests, nodes = check_links(call.flat_ids, call.first_child, call.next_sibling, on_gpu)
    check_axes(call.path, "requests", "longest path")
    shapes: list[tuple[Array | None, Any, tuple[int, ...]]] = [
        (call.candidates, INDICES, (requests, nodes)),
        (call.predicts, INDICES, (requests * nodes,)),
        (call.path, INDICES, (requests, max(call.path.shape[1], 1))),
        (call.num_accepted, INDICES, (requests,)),
        (call.target_tokens, INDICES, (requests, nodes)),
        (call.coins, ["float32"], (requests, nodes)),
        (call.last_coins, ["float32"], (requests,)),
    ]
    if call.target_tokens is None:
        if call.target_probs is None or call.coins is None or call.rejected_probs is None:
            raise TypeError("either target_tokens, or all of target_probs, coins and rejected_probs, must be tensors")
        check_logits(call.target_probs, True, on_gpu, "requests", "nodes")
        rows = requests, nodes, call.target_probs.shape[2]
        shapes += (call.target_probs, ["float32"], rows), (call.rejected_probs, ["float32"], rows)
    for array, dtypes, shape in shapes:
        if array is not None:
            check_dtype(array, dtypes)
            check_shape(array, shape, "by flat_ids")
    return {}


def _reference(call: Any) -> None:
    candidates, flat_ids, first_child, next_sibling, predicts, path, num_accepted, target_tokens = call[:8]
    target_probs, coins, last_coins, rejected_probs, single_threshold, sum_threshold = call[8:]
    nodes = candidates.shape[1]
    for request, tokens in enumerate(candidates.tolist()):
        emitted: list[Any] = []
        visited, child, used = [0], int(first_child[request, 0]), 0.0
        for _ in range(nodes - 1):
            if not 0 <= child < nodes or len(visited) == path.shape[1]:
                break
            at, token = (request, visited[-1]), tokens[child]
            accepts = target_probs is None and token == target_tokens[at]
            if target_probs is not None and 0 <= token < target_probs.shape[-1]:
                probability = float(target_probs[at][token])
                used += probability / sum_threshold
                accepts = probability > 0 and (coins[at] <= used or probability >= single_threshold)
                if not accepts:
                    rejected_probs[at][token] = probability
            if accepts:
                visited, emitted, used = [*visited, child], [*emitted, token], 0.0
            child = int((first_child if accepts else next_sibling)[request, child])
        at = request, visited[-1]
        if target_probs is None:
            emitted.append(target_tokens[at])
        else:
            coin = (coins[at] - used) / (1 - used) if last_coins is None else last_coins[request]
            left = (target_probs[at] - rejected_probs[at]).nan_to_num(0).clamp(0, 1).double()
            emitted.append(invert(left, coin.nan_to_num(0).double().clamp(0, 1 - 2**-50))[0] * left.any())
        num_accepted[request], path[request, : len(visited)] = len(visited) - 1, flat_ids[request, visited]
        for flat_id, token in zip(flat_ids[request, visited].tolist(), emitted, strict=True):
            if 0 <= flat_id < len(predicts):
                predicts[flat_id] = token


def _steps(call: EagleVerify[Array], steps: Steps) -> None:
    steps.launch(EAGLE_VERIFY, {}, **call._asdict())


_OPERATOR = Operator("eagle_verify", EagleVerify, check=_check, reference=_reference, steps=_steps)
