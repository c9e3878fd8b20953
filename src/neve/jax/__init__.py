"""neve's attention for JAX, on the kernels that torch loads. It needs jax-tvm-ffi, and no torch."""

from neve.jax.operators import attention, paged_attention, ragged_attention

__all__ = ["attention", "paged_attention", "ragged_attention"]
