// Deals the tiles of `linear` out to blocks.
#pragma once

#include "../operands.cuh"

namespace neve::gemm {

// A team of blocks makes a patch of one, two or four tiles, and splits K. Where the tier has clusters it is one, and
// two tiles that have the same columns, or the same rows, then fetch them once by TMA multicast.
class Schedule {
 public:
  // Splits end on multiples of this whatever the tile, so that all tiles sum in the same order.
  static constexpr int kSplitUnit = 256;

  struct Shape {
    int64_t matrices, tokens, features, depth;
  };

  // A tile may be given fewer features than it has room for, so that every SM gets as many.
  template <class Tile>
  Schedule(Tile, Shape shape, int tile_features, int splits, bool shares_columns, bool shares_rows)
      : tokens_(shape.tokens), features_(shape.features), depth_(shape.depth), tile_features_(tile_features),
        shares_columns_(shares_columns), shares_rows_(shares_rows), splits_(splits), team_(splits * patch()) {
    const int of_tokens = ceil_div(tokens_, Tile::kTokens), of_features = ceil_div(features_, tile_features);
    const int64_t columns_of_tiles = ceil_div(Tile::kSwapped ? of_tokens : of_features, 1 << shares_rows_);
    rows_of_tiles_ = ceil_div(Tile::kSwapped ? of_features : of_tokens, 1 << shares_columns_);
    per_band_ = Divisor(kBand * columns_of_tiles);
    per_matrix_ = Divisor(rows_of_tiles_ * columns_of_tiles);
    turns_ = teams_ = shape.matrices * per_matrix_.value;
  }

  // Fewer teams then take several turns each.
  void limit_blocks(int blocks) { teams_ = std::min(teams_, std::max(blocks / team(), 1)); }
  int64_t blocks() const { return int64_t{teams_} * team(); }

  __host__ __device__ int team() const { return team_.value; }
  __host__ __device__ int splits() const { return splits_.value; }
  __host__ __device__ int patch() const { return 1 << shares_columns_ << shares_rows_; }
  // The bit of the rank in which the blocks differ that share these, or 0.
  __host__ __device__ int column_sharers() const { return shares_columns_; }
  __host__ __device__ int row_sharers() const { return shares_rows_ << shares_columns_; }
  __device__ int rank() const { return team_.divide(blockIdx.x).remainder; }
  __device__ int split() const { return rank() >> shares_columns_ >> shares_rows_; }
  __device__ int rank_of(int split) const { return split * patch() + (rank() & (patch() - 1)); }

  template <class Tile, class Visit>
  __device__ void for_each(Visit visit) const {
    int turn = team_.divide(blockIdx.x).quotient;
    do visit(work<Tile>(turn));
    while (!Tile::kSwapped && (turn += teams_) < turns_);
  }

 private:
  // Tiles are walked down bands of this many rows, so that those in flight share both operands in L2.
  static constexpr int kBand = 8;

  template <class Tile>
  __device__ Work work(int turn) const {
    const auto [matrix, in_matrix] = per_matrix_.divide(turn);
    const auto [band, in_band] = per_band_.divide(in_matrix);
    const unsigned height = min(kBand, rows_of_tiles_ - band * kBand);
    const int row = ((band * kBand + in_band % height) << shares_columns_) + (rank() & shares_columns_);
    const int column = (in_band / height << shares_rows_) + (rank() >> shares_columns_ & shares_rows_);
    const int token = (Tile::kSwapped ? column : row) * Tile::kTokens;
    const int feature = (Tile::kSwapped ? row : column) * tile_features_;
    const auto boundary = [&](int split) {
      return min(splits_.divide(split * ceil_div(depth_, kSplitUnit)).quotient * kSplitUnit, depth_);
    };
    return {{matrix, token, min(tokens_ - token, Tile::kTokens)},
            {matrix, feature, min(features_ - feature, tile_features_)},
            boundary(split()),
            boundary(split() + 1)};
  }

  int tokens_, features_, depth_, tile_features_, rows_of_tiles_, turns_, teams_, shares_columns_, shares_rows_;
  Divisor splits_, team_, per_band_, per_matrix_;
};

struct Problem : Operands {
  Schedule schedule;
  bool reads_weights_once;
  int stage_bytes;  // What TMA delivers to a stage.
  CUtensorMap out_map;
};

}  // namespace neve::gemm
