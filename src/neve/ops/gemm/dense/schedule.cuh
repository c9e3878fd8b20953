// Deals the tiles of `linear` out to blocks.
#pragma once

#include "../operands.cuh"

namespace neve::gemm {

// A team of blocks, which is a cluster, makes a patch of one, two or four tiles. Two tiles that have the same columns,
// or the same rows, fetch them once by TMA multicast. K is shared out in one of two ways, or not at all:
//
// Split-K   The team has several blocks for each tile, and makes one patch.
// Stream-K  Teams are persistent. The patches of the last round, which would leave some teams idle, are cut along K
//           into pieces, so that each team has as much. A second kernel adds the pieces.
class Schedule {
 public:
  // Splits end on multiples of this whatever the tile, so that all tiles sum in the same order.
  static constexpr int kSplitUnit = 256;
  static constexpr int kWhole = -1;

  struct Shape {
    int64_t matrices, tokens, features, depth;
  };

  // `Tiling` in tiling.py describes these.
  struct Choice {
    int64_t features, splits, pieces, most_blocks;
    bool shares_columns, shares_rows;
  };

  template <class Tile>
  Schedule(Tile, Shape shape, Choice choice)
      : tokens_(shape.tokens), features_(shape.features), depth_(shape.depth), tile_tokens_(Tile::kTokens),
        tile_features_(choice.features), shares_columns_(choice.shares_columns), shares_rows_(choice.shares_rows),
        splits_(choice.splits), team_(choice.splits * patch()), units_(std::max(ceil_div(depth_, kSplitUnit), 1)) {
    const int of_tokens = ceil_div(tokens_, tile_tokens_), of_features = ceil_div(features_, tile_features_);
    const int64_t columns_of_tiles = ceil_div(Tile::kSwapped ? of_tokens : of_features, 1 << shares_rows_);
    rows_of_tiles_ = ceil_div(Tile::kSwapped ? of_features : of_tokens, 1 << shares_columns_);
    per_band_ = Divisor(kBand * columns_of_tiles);
    per_matrix_ = Divisor(rows_of_tiles_ * columns_of_tiles);

    const int turns = shape.matrices * per_matrix_.value, units = units_.value;
    const int room = splits() > 1 ? turns : std::max<int>(choice.most_blocks / team(), 1);
    share_ = Divisor(std::max(ceil_div(turns % room * units, room), ceil_div<int>(units, choice.pieces)));
    cut_turns_ = share_.value < units ? turns % room : 0;
    whole_turns_ = turns - cut_turns_;
    teams_ = std::min(room, whole_turns_ + ceil_div(cut_turns_ * units, share_.value));
  }

  int64_t blocks() const { return int64_t{teams_} * team(); }
  __host__ __device__ int cut_tiles() const { return cut_turns_ * patch(); }

  __host__ __device__ int team() const { return team_.value; }
  __host__ __device__ int splits() const { return splits_.value; }
  __host__ __device__ int patch() const { return 1 << shares_columns_ << shares_rows_; }
  // The bit of the rank in which the blocks differ that share these, or 0.
  __host__ __device__ int column_sharers() const { return shares_columns_; }
  __host__ __device__ int row_sharers() const { return shares_rows_ << shares_columns_; }
  __device__ int rank() const { return team_.divide(blockIdx.x).remainder; }
  __device__ int split() const { return rank() >> shares_columns_ >> shares_rows_; }
  __device__ int rank_of(int split) const { return split * patch() + (rank() & (patch() - 1)); }

  // Calls `visit(work, piece)`. `piece` is the place in scratch that takes the sums, or `kWhole`.
  template <class Tile, class Visit>
  __device__ void for_each(Visit visit) const {
    const int team = team_.divide(blockIdx.x).quotient;
    int unit = team * share_.value;
    const int end_unit = Tile::kSwapped ? min(unit + share_.value, cut_turns_ * units_.value) : 0;
    for (int turn = team; turn < whole_turns_ || unit < end_unit; turn += teams_) {
      const auto boundary = [&](int split) { return splits_.divide(split * units_.value).quotient; };
      int own_turn = turn, first = boundary(split()), end = boundary(split() + 1), piece = kWhole;
      if (Tile::kSwapped && turn >= whole_turns_) {
        const auto [cut, within] = units_.divide(unit);
        own_turn = whole_turns_ + cut;
        first = within;
        end = min(within + end_unit - unit, units_.value);
        piece = (team + cut) * patch() + rank();
        unit += end - first;
      }
      Work work = locate<Tile::kSwapped>(own_turn, rank());
      work.first_k = uniform(first * kSplitUnit);
      work.end_k = uniform(min(end * kSplitUnit, depth_));
      visit(work, piece);
    }
  }

  // A tile that is cut. Its pieces lie a patch apart in scratch.
  struct CutTile {
    Work work;
    int first_piece, pieces;
  };

  __device__ CutTile cut_tile(int index) const {
    const int cut = index >> shares_columns_, rank = index & shares_columns_;
    const int first = share_.divide(cut * units_.value).quotient;
    const int last = share_.divide((cut + 1) * units_.value - 1).quotient;
    return {locate<true>(whole_turns_ + cut, rank), (first + cut) * patch() + rank, last - first + 1};
  }

 private:
  // Tiles are walked down bands of this many rows, so that those in flight share both operands in L2.
  static constexpr int kBand = 8;

  template <bool kSwapped>
  __device__ Work locate(int turn, int rank) const {
    const auto [matrix, in_matrix] = per_matrix_.divide(turn);
    const auto [band, in_band] = per_band_.divide(in_matrix);
    const unsigned height = min(kBand, rows_of_tiles_ - band * kBand);
    const int row = ((band * kBand + in_band % height) << shares_columns_) + (rank & shares_columns_);
    const int column = (in_band / height << shares_rows_) + (rank >> shares_columns_ & shares_rows_);
    const int token = (kSwapped ? column : row) * tile_tokens_, feature = (kSwapped ? row : column) * tile_features_;
    return {{matrix, token, min(tokens_ - token, tile_tokens_)},
            {matrix, feature, min(features_ - feature, tile_features_)}};
  }

  int tokens_, features_, depth_, tile_tokens_, tile_features_, shares_columns_, shares_rows_;
  int rows_of_tiles_, whole_turns_, cut_turns_, teams_;
  Divisor splits_, team_, units_, per_band_, per_matrix_;
  Divisor share_;  // The units of K that each team takes of the tiles that are cut.
};

struct Problem : Operands {
  Schedule schedule;
  float4* pieces;       // [pieces, a tile's features / 16, its tokens / 8, 32 lanes] of fragments.
  bool evicts_weights;  // Whether L2 may drop the weights first, as they are read once.
  bool accumulates;     // Whether the product is added to what `out` holds.
  int stage_bytes;      // What TMA delivers to a stage.
  CUtensorMap out_map;
};

}  // namespace neve::gemm
