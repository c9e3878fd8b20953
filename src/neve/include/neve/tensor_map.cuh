// Describes a tensor to TMA, without linking the driver's library.
#pragma once

#include <cuda.h>
#include <neve/launch.cuh>
#include <neve/swizzled_tile.cuh>

namespace neve {

// Maps 16-bit values, with the contiguous axis first and strides in elements. A box is `box_rows` along the second
// axis, by `box_planes` along the third, and lands as so many rows of a slab of a SwizzledTile. What lies outside the
// tensor reads as zero. The driver needs a current context for this, so call it while a Launcher lives.
inline CUtensorMap slab_map(const void* data, const int64_t (&sizes)[4], const int64_t (&strides)[3],
                            cuuint32_t box_rows, cuuint32_t slab_columns = kSlabColumns, cuuint32_t box_planes = 1) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  static const int driver = [] {
    int version;
    check(cudaDriverGetVersion(&version));
    return version;
  }();

  cuuint64_t extents[4], byte_strides[3], span = extents[0] = sizes[0];
  for (int axis = 0; axis < 3; ++axis) {
    extents[axis + 1] = sizes[axis + 1];
    byte_strides[axis] = strides[axis] * 2;
    span += (sizes[axis + 1] - 1) * strides[axis];
  }
  const cuuint32_t box[4] = {slab_columns, box_rows, box_planes, 1};
  const cuuint32_t steps[4] = {1, 1, 1, 1};
  const auto swizzle = slab_columns == kSlabColumns ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(data), extents,
                                 byte_strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("RuntimeError", "CUDA: cuTensorMapEncodeTiled gave error %d", status);
  // Drivers up to 13.1 set a bit that is wrong for a tensor under 128 KiB.
  if (driver <= 13010 && span * 2 < 128 << 10) map.opaque[1] &= ~(uint64_t{1} << 21);
  return map;
}

}  // namespace neve
