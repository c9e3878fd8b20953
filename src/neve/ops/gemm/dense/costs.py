"""The constants of the dense GEMM's cost model, for each tier."""

from typing import NamedTuple


class Costs(NamedTuple):
    """The costs are in microseconds.

    They were fitted on an H100 to every likely tiling of 310 GEMMs, of 1 to 3,008 tokens and 8 pairs of formats. On
    those the model's choice is 1% slower than the best on average, over 10% slower for ten, and 24% at worst. What all
    tilings cost alike is left out.
    """

    late_start: float = 0.326
    """A tile that fills its SM cannot start beside the previous kernel."""
    overlap: float = 3.96
    """The exponent of the norm that joins the limits."""
    dram_byte: float = 3.04e-5
    """This and `l2_byte` are for one SM's share of the rate."""
    l2_byte: float = 1.79e-5
    sm_byte: float = 9.12e-6
    """The rate at which one SM can take bytes in."""
    latency: float = 1.26
    zeroed_byte: float = 3.92e-5
    """TMA is slow to fill the part of a box that lies past the last token."""
    byte_product: float = 9.57e-8
    block_of_k: float = 0.138
    column_scale: float = 1.3e-7
    dequantized_weight: float = 9.76e-6
    slow_dequantizing: float = 1.71
    """A factor, for W8A16 and W4A8."""
    dequantized_block: float = 0.244
    drained_block: float = 0.177
    """What a tile adds whose registers are too full for one stage's products to run on into the next."""
    unswapped_product: float = 1.42
    """A factor."""
    unswapped_scales: float = 0.0753
    epilogue: float = 0.0907
    swapped_sum: float = 0.000178
    unswapped_sum: float = 6.94e-5
    split_sum: float = 5.34e-5
    split: float = 0.234
    adding: float = 3.3
    """Stream-K's second kernel."""
    piece_sum: float = 0.000107


class CublasTokens(NamedTuple):
    """The smallest M at which cuBLAS beats our kernel, with any quantised side dequantised first."""

    plain: int
    int4: int
    other_weights: int


# By whether the tier has wgmma.
COSTS = {True: Costs(), False: Costs(zeroed_byte=0.0)}
CUBLAS_TOKENS = {True: CublasTokens(129, 4096, 1536), False: CublasTokens(33, 256, 256)}
