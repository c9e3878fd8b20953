// The tensor cores' product of one slab of a stage, which is 128 bytes of x deep. A warp has 16 rows of the A operand
// and all of a part's columns. Each tier's file defines:
//
//   StageView       how a warp finds the operands in a stage.
//   PlainRows       how a warp holds rows of A that need no dequantising.
//   take_rows       gets those of a slab. `row` is the first of the warp's 16.
//   start_product   sums = rows * columns, plus sums if `adds`. The columns start at the tile's row `first`,
//                   and K at `first_step`.
//   await_products  waits until at most so many of the latest products are unfinished.
#pragma once

#if NEVE_WGMMA
#include "tiers/consumer_wgmma.cuh"
#else
#include "tiers/consumer_mma.cuh"
#endif
