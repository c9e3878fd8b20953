"""The constants of the dense GEMM's cost model, for each tier."""

from typing import NamedTuple


class Costs(NamedTuple):
    """The costs are in microseconds.

    They were fitted on an H100 to 616 GEMMs of 16 to 4,096 tokens. On 318 others, with weights of other sizes, the
    model's choice is 2% slower than the best on average, over 15% slower for six, and 30% at worst.
    """

    fixed: float = 1.9
    dram_byte: float = 4.4e-5
    """This and `l2_byte` are for one SM's share of the rate."""
    l2_byte: float = 2.06e-5
    latency: float = 0.61
    zeroed_byte: float = 4.55e-5
    """TMA is slow to fill the part of a box that lies past the last token."""
    byte_product: float = 1.2e-7
    dequantized_weight: float = 9e-6
    column_scale: float = 1.32e-7
    block_of_k: float = 0.178
    unswapped_epilogue: float = 0.256
    transposed_sum: float = 4.21e-5
    lone_epilogue: float = 0.504
    """What an epilogue adds where no second block on the SM hides it."""
    split_sum: float = 1.17e-4
    split: float = 0.0788
    crowding: float = 1.21
    """A factor. Large clusters share SMs while others stay idle."""
    split_kernel: float = 0.0
    """Without clusters, a second kernel adds up split-K's parts."""


class CublasTokens(NamedTuple):
    """The smallest M at which cuBLAS beats our kernel, with any quantised side dequantised first."""

    plain: int
    int4: int
    other_weights: int


COSTS = {"hopper": Costs(), "portable": Costs(zeroed_byte=0.0, split_kernel=2.0)}
CUBLAS_TOKENS = {"hopper": CublasTokens(129, 4096, 1536), "portable": CublasTokens(33, 256, 256)}
