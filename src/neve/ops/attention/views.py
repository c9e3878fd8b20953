"""Brings attention's inputs to the axes and the alignment that the kernels take. Needs no framework."""

from neve.ops.attention.call import Inputs
from neve.runtime.arrays import Array
from neve.runtime.steps import Steps


def for_kernels(x: Inputs[Array], steps: Steps) -> Inputs[Array]:
    """Caches are too large to copy, and have been checked."""
    x = x._replace(q=steps.in_vectors(x.q))
    if x.q_rope is not None:  # MLA's caches get an axis for their one head.
        latent, rope = steps.with_axis(x.k, 2), x.rope_cache and steps.with_axis(x.rope_cache, 2)
        return x._replace(k=latent, v=latent, rope_cache=rope, q_rope=steps.in_vectors(x.q_rope))
    if x.page_table is None:
        x = x._replace(k=steps.in_vectors(x.k), v=steps.in_vectors(x.v))
    if (mask := x.mask) is not None and (missing := 4 - mask.ndim):
        x = x._replace(mask=steps.view(mask, (1,) * missing + mask.shape, (0,) * missing + mask.strides))
    return x
