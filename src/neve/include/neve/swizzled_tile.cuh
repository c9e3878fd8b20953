// A matrix of 16-bit values in shared memory, in the one layout that TMA, wgmma and ldmatrix all take:
// slabs of 64 columns, in which the 16-byte chunks of a row are permuted by the row's number.
// A tile of 32 columns is one slab of half the width, which wgmma is not told of.
#pragma once

#include <neve/ptx/memory.cuh>
#include <neve/ptx/wgmma.cuh>

namespace neve {

constexpr int kSlabColumns = 64;

template <int kRows, int kColumns>
struct alignas(1024) SwizzledTile {
  static constexpr int kWidth = kColumns == 32 ? 32 : kSlabColumns;
  static constexpr int kSlabs = kColumns / kWidth, kSlabBytes = kRows * kWidth * 2;
  static_assert(kRows % 8 == 0 && kColumns % kWidth == 0, "the swizzle repeats every 8 rows, in whole slabs");

  char bytes[kSlabs * kSlabBytes];

  __device__ static uint32_t offset(uint32_t row, uint32_t column) {
    if constexpr (kWidth == 32) return row * 64 + (column * 2 ^ row / 2 % 4 * 16);
    else return column / kSlabColumns * kSlabBytes + row * 128 + (column % kSlabColumns * 2 ^ row % 8 * 16);
  }
  __device__ uint32_t address(int row, int column) const { return shared_address(bytes) + offset(row, column); }

  template <class T>
  __device__ T& at(int row, int column) {
    return *reinterpret_cast<T*>(bytes + offset(row, column));
  }

  // Describes an operand whose K is the 16 columns from `column`. Its rows start at `row`, a multiple of 8.
  __device__ Descriptor<false> rows_from(int row, int column) const { return {describe(row, column, 16)}; }

  // Describes an operand whose K is the 16 rows from `row`. Its columns start at `column`, a multiple of 64.
  __device__ Descriptor<true> columns_from(int row, int column) const { return {describe(row, column, kSlabBytes)}; }

 private:
  __device__ uint64_t describe(uint32_t row, uint32_t column, uint32_t leading_bytes) const {
    static_assert(kWidth == kSlabColumns, "a transposed descriptor needs the 128-byte swizzle");
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRows = uint64_t{1024 / 16} << 32;
    const uint32_t start = (shared_address(bytes) / 16 & 0x3FFF) + row * 8;
    return kSwizzle128 | kEightRows | (start + offset(0, column) / 16 + (leading_bytes / 16 << 16));
  }
};

}  // namespace neve
