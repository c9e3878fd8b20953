"""Which forward kernels serve an attention call. Needs no framework."""

from neve.ops.attention.call import Constants, Inputs
from neve.ops.attention.decode import steps as decode
from neve.ops.attention.dense_8_bit import steps as dense_8_bit
from neve.ops.attention.prefill import steps as prefill
from neve.ops.attention.prefill.steps import Taken
from neve.ops.attention.short import steps as short
from neve.runtime.arrays import Array
from neve.runtime.checks import INT32_MAX
from neve.runtime.gpu import Gpu
from neve.runtime.steps import Steps

ALL_QUERIES = INT32_MAX
# With more rows to a KV head, the decode kernel falls behind memory.
_DECODE_ROWS = 32
# Beside a prompt, so many decoding requests cost less in the prefill kernel than a launch of their own does.
_FEW_REQUESTS = 128


def launch_forward(x: Inputs[Array], c: Constants, out: Array, lse: Array | None, steps: Steps) -> Taken:
    """Returns which requests go to the decode kernel or the short one. The others go to the prefill kernel."""
    if dense_8_bit.serves(x, c, steps.gpu):
        dense_8_bit.launch_dense_8_bit(x, c, out, lse, steps)
        return Taken()
    if short.is_faster(x, c, steps.gpu):
        short.launch_short(x, c, out, lse, steps)
        taken = Taken(short.MOST_TOKENS, short.MOST_TOKENS)
        if x.layout == "ragged":
            prefill.launch_prefill(x, c, out, lse, steps, taken=taken)
        return taken

    has_fp8_queries = x.q.itemsize == 1
    taken = Taken(_most_decoded_queries(x._replace(q=x.q._replace(dtype=out.dtype)), c, steps.gpu))
    in_8_bits = taken.queries < ALL_QUERIES and prefill.multiplies_in_8_bits(x, c, steps.gpu)
    if has_fp8_queries and in_8_bits:  # A copy of all the queries would cost more than the decode kernel saves.
        taken = Taken()
    elif has_fp8_queries:
        x = x._replace(q=steps.copied(x.q, out.dtype), q_rope=x.q_rope and steps.copied(x.q_rope, out.dtype))
    if taken.queries > 0:
        decode.launch_decode(x, c, out, lse, taken.queries, steps)
    if in_8_bits:
        prefill.launch_8_bit(x, c, out, lse, steps, taken=taken)
    elif prefill.has_few_heads(x, c, steps.gpu):
        prefill.launch_few_heads(x, c, out, lse, steps)
    elif taken.queries < ALL_QUERIES:
        prefill.launch_prefill(x, c, out, lse, steps, taken=taken)
    return taken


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
    return most if x.requests() > _FEW_REQUESTS else 0
