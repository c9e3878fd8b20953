// Stands for an outside library such as CUTLASS: it is needed to build the kernel, and not to load a bundle of it.
#pragma once

__device__ inline float softsign(float x) { return x / (1 + fabsf(x)); }
