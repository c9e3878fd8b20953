// Moves short runs of a row between global memory and registers, at any address.
#pragma once

#include <neve/numeric.cuh>
#include <neve/ptx/memory.cuh>

namespace neve {

// Bytes as registers hold them. Loads stay in flight until these are converted.
template <int kBytes>
struct Words {
  uint32_t words[(kBytes + 3) / 4];
};

namespace detail {

template <int kPiece, int kBytes>
__device__ inline void load_pieces(Words<kBytes>& to, const char* from, int bytes) {
#pragma unroll
  for (int at = 0; at < kBytes; at += kPiece) {
    if (at >= bytes) continue;
    if constexpr (kPiece >= 4) {
      const auto piece = *reinterpret_cast<const Vector<uint32_t, kPiece / 4>*>(from + at);
      memcpy(&to.words[at / 4], &piece, kPiece);
    } else {
      using Piece = std::conditional_t<kPiece == 2, uint16_t, uint8_t>;
      to.words[at / 4] |= uint32_t{*reinterpret_cast<const Piece*>(from + at)} << at % 4 * 8;
    }
  }
}

template <int kPiece, int kBytes>
__device__ inline void store_pieces(char* to, const Words<kBytes>& from, int bytes) {
#pragma unroll
  for (int at = 0; at < kBytes; at += kPiece) {
    if (at >= bytes) continue;
    const uint32_t* words = &from.words[at / 4];
    if constexpr (kPiece == 16) st_global(to + at, uint4{words[0], words[1], words[2], words[3]});
    else if constexpr (kPiece == 8) st_global(to + at, uint2{words[0], words[1]});
    else if constexpr (kPiece == 4) *reinterpret_cast<uint32_t*>(to + at) = words[0];
    else if constexpr (kPiece == 2) *reinterpret_cast<uint16_t*>(to + at) = words[0] >> at % 4 * 8;
    else to[at] = words[0] >> at % 4 * 8;
  }
}

// Calls `move(piece size, bytes)` with pieces that the address allows.
template <bool kAligned, int kBytes, int kElementBytes, class Move>
__device__ inline void in_pieces(const void* address, int bytes, Move move) {
  constexpr int kWidest = kBytes % 16 == 0 ? 16 : kBytes & -kBytes;
  if constexpr (kAligned) {
    if (bytes > 0) move(std::integral_constant<int, kWidest>(), kBytes);
  } else {
    constexpr int kPiece = kWidest < 8 ? kWidest : 8;
    const bool fits = bytes >= kBytes && reinterpret_cast<uintptr_t>(address) % kPiece == 0;
    if (fits) move(std::integral_constant<int, kPiece>(), kBytes);
    else move(std::integral_constant<int, kElementBytes>(), bytes);
  }
}

}  // namespace detail

// The first `count` of `kCount` elements, and then zeros. With `kAligned` a run is aligned, and whole or absent.
template <int kCount, bool kAligned, class T>
__device__ inline auto load_run(const T* from, int count = kCount) {
  Words<kCount * sizeof(T)> run{};
  detail::in_pieces<kAligned, kCount * sizeof(T), sizeof(T)>(
      from, min(count, kCount) * int{sizeof(T)}, [&](auto piece, int bytes) {
        detail::load_pieces<decltype(piece)::value>(run, reinterpret_cast<const char*>(from), bytes);
      });
  return run;
}

template <bool kAligned, class T, int kBytes>
__device__ inline void store_run(T* to, const Words<kBytes>& run, int count = kBytes / sizeof(T)) {
  const int wanted = min(count, int{kBytes / sizeof(T)}) * int{sizeof(T)};
  detail::in_pieces<kAligned, kBytes, sizeof(T)>(to, wanted, [&](auto piece, int bytes) {
    detail::store_pieces<decltype(piece)::value>(reinterpret_cast<char*>(to), run, bytes);
  });
}

template <class T, int kBytes>
__device__ inline auto to_floats(const Words<kBytes>& run) {
  Vector<float, kBytes / sizeof(T)> values;
#pragma unroll
  for (int i = 0; i < kBytes / sizeof(T); ++i) {
    if constexpr (sizeof(T) == 4) values[i] = __uint_as_float(run.words[i]);
    else values[i] = i % 2 ? unpack<T>(run.words[i / 2]).y : unpack<T>(run.words[i / 2]).x;
  }
  return values;
}

template <class T, int kCount>
__device__ inline auto from_floats(const Vector<float, kCount>& values) {
  Words<kCount * sizeof(T)> run;
#pragma unroll
  for (int i = 0; i < kCount; i += 4 / sizeof(T)) {
    if constexpr (sizeof(T) == 4) run.words[i] = __float_as_uint(values[i]);
    else run.words[i / 2] = pack<T>(values[i], values[min(i + 1, kCount - 1)]);
  }
  return run;
}

// Rearranges two adjacent runs, so that the first has the even elements and the second the odd ones.
template <class T, int kBytes>
__device__ inline void deinterleave(Words<kBytes>& first, Words<kBytes>& second) {
  const Words<kBytes> both[2] = {first, second};
#pragma unroll
  for (int i = 0; i < kBytes / 4; ++i) {
    const uint32_t* pair = &both[i * 8 / kBytes].words[2 * i % (kBytes / 4)];
    first.words[i] = sizeof(T) == 4 ? pair[0] : __byte_perm(pair[0], pair[1], 0x5410);
    second.words[i] = sizeof(T) == 4 ? pair[1] : __byte_perm(pair[0], pair[1], 0x7632);
  }
}

// Loads from a tensor that is in the rows' type, or in float32 if it is `wide`.
template <class T, int kCount, bool kAligned>
__device__ inline Vector<float, kCount> load_floats(const void* data, int64_t offset, bool wide, int count = kCount) {
  if (sizeof(T) == 4 || wide)
    return to_floats<float>(load_run<kCount, kAligned>(static_cast<const float*>(data) + offset, count));
  return to_floats<T>(load_run<kCount, kAligned>(static_cast<const T*>(data) + offset, count));
}

}  // namespace neve
