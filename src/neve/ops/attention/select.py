"""Which forward kernels serve an attention call. Needs no framework."""

from neve.ops.attention.call import Constants, Inputs
from neve.ops.attention.decode import steps as decode
from neve.ops.attention.prefill.steps import add_prefill
from neve.runtime.arrays import Array
from neve.runtime.checks import INT32_MAX
from neve.runtime.gpu import Gpu
from neve.runtime.steps import Steps

ALL_QUERIES = INT32_MAX
# With more rows to a KV head, the decode kernel falls behind memory.
_DECODE_ROWS = 32
# Beside a prompt, so many decoding requests cost less in the prefill kernel than a launch of their own does.
_FEW_REQUESTS = 128


def add_forward(x: Inputs[Array], c: Constants, out: Array, lse: Array | None, steps: Steps) -> int:
    """Returns the most queries of a request that goes to the decode kernel. Longer ones go to the prefill kernel."""
    most_queries = _most_decoded_queries(x, c, steps.gpu)
    if most_queries > 0:
        decode.add_decode(x, c, out, lse, most_queries, steps)
    if most_queries < ALL_QUERIES:
        add_prefill(x, c, out, lse, steps, fewest_queries=most_queries + 1)
    return most_queries


def _most_decoded_queries(x: Inputs[Array], c: Constants, gpu: Gpu) -> int:
    if not decode.serves(x, c):
        return 0
    if x.q_offsets is None:
        return ALL_QUERIES
    tokens, heads, _ = x.q.shape
    if c.batch_invariant:
        # Only the decode kernel can split a request the same way in every batch, so it takes more.
        most = decode.most_invariant_queries(x, gpu)
        return ALL_QUERIES if tokens <= most else most
    most = max(1, _DECODE_ROWS // (heads // x.k.shape[2]))
    if tokens <= most or (c.max_q_len is not None and c.max_q_len <= most):
        return ALL_QUERIES
    return most if x.k.itemsize == 1 or x.requests() > _FEW_REQUESTS else 0
