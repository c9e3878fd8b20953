"""Every kernel that neve ships."""

from neve.ops.attention import kernels as attention

FAMILIES = (attention,)

KERNELS = tuple(kernel for family in FAMILIES for kernel in family.KERNELS)
SAMPLES = tuple(sample for family in FAMILIES for sample in family.SAMPLES)
"""The (kernel, variant) pairs that the quick compile check covers."""
