// Deals out the items that work_list.cuh has numbered. A block takes the next ticket as its item nears its end.
//
// Within a band, KV heads come in sections of about two items for each block, and a section's longest tiles
// first: so items that run together share keys in L2, and the last ones are short.
#pragma once

#include "problem.cuh"

namespace neve::prefill {

struct KeyRun {
  int first_key, steps;
};

// Even no keys take a step, after which the zeros are written.
__device__ inline KeyRun keys_of_tile(const Problem& p, const Request& r, int row_tile) {
  const int end_row = min((row_tile + 1) * kRows, r.queries * p.group.value);
  const int first_key = r.first_key(p, p.group.divide(row_tile * kRows).quotient) & -kWindowAlignment;
  const int end_key = r.end_key(p, p.group.divide(end_row - 1).quotient);
  return {first_key, static_cast<int>(ceil_div<uint32_t>(max(end_key - first_key, 1), kKeys))};
}

// Turns one warp's tickets into items.
class Dealer {
 public:
  __device__ void start(const Problem& p) {
    if (p.work_list) {
      prefetch_l1(&p.work_list->bands[min(threadIdx.x % 32, p.bands)]);
      band_ = p.work_list->first_band;
    }
    draw(p);
  }

  // Without a list the blocks take their turns forwards and backwards, which evens out items that get shorter.
  __device__ void draw(const Problem& p) {
    if (p.work_list) ticket_ = uniform(threadIdx.x % 32 ? 0 : atomicAdd(&p.work_list->next_ticket, 1));
    else ticket_ = uniform((ticket_ + gridDim.x) / gridDim.x * 2 * gridDim.x - 1 - ticket_);
  }

  __device__ void deal(const Problem& p, const Item* previous, Item& item, int& last_slot) {
    const bool is_first_lane = threadIdx.x % 32 == 0;
    if (previous && previous->later_steps) {
      if (!is_first_lane) return;
      item = *previous;
      item.top_key -= item.steps * kKeys;
      item.follows_segment = true;
      return start_segment(item, item.later_steps);
    }
    const Band* band = find_band(p);
    if (!band) {
      if (is_first_lane) item.steps = 0;
      return;
    }
    const Turn turn = find_turn(p, *band);
    const int number = band->request.index + turn.head / p.kv_heads;
    // Tokens are dealt in order, so a token's request is none before the previous one's.
    const int request = p.chosen.positions ? owner_of(p, number, previous ? previous->request.index : 0) : number;
    if (!is_first_lane) return;
    item.request = band->request;
    item.request.index = request;
    item.first_position = item.request.first_key(p, 0);
    item.end_position = item.request.keys;
    const bool is_owned = !p.chosen.positions || join_owner(p, number, item);
    describe(p, *band, turn, is_owned, item);
    // A piece of a split item also joins the block's list of slots.
    if (item.pieces > 1 && item.piece < item.pieces) {
      const int slot = item.first_slot + item.piece;
      p.slots[slot].item = item;
      p.slots[slot].earlier_slot = last_slot;
      last_slot = slot;
    }
  }

 private:
  // A ticket's place in its band. `head` runs through the KV heads of all the band's requests.
  struct Turn {
    uint32_t head, in_head;
  };

  __device__ static void start_segment(Item& item, int steps) {
    item.steps = min(steps, kSegmentSteps);
    item.later_steps = steps - item.steps;
  }

  __device__ const Band* find_band(const Problem& p) {
    if (!p.work_list) return ticket_ < p.only_band.end_ticket ? &p.only_band : nullptr;
    const int end = p.work_list->end_band;
    for (int passed = 32; passed == 32; band_ += passed) {
      const int index = band_ + threadIdx.x % 32;
      passed = __popc(__ballot_sync(kAllLanes, index < end && p.work_list->bands[index].end_ticket <= ticket_));
    }
    return band_ < end ? &p.work_list->bands[band_] : nullptr;
  }

  __device__ Turn find_turn(const Problem& p, const Band& band) const {
    const uint32_t per_head = band.row_tiles * band.splits, number = ticket_ - band.first_ticket;
    // The first section takes the remainder, so that the last is whole.
    const uint32_t all_heads = band.requests * p.kv_heads, heads = band.section_heads;
    const uint32_t end_head = all_heads - (all_heads - 1 - number / per_head) / heads * heads;
    const uint32_t size = min(end_head, heads), in_section = number - (end_head - size) * per_head;
    return {end_head - size + in_section % size, in_section / size};
  }

  // Gives a token of sparse attention its request's pages, and the positions that it may see. False if it has none.
  __device__ static bool join_owner(const Problem& p, int token, Item& item) {
    Request& r = item.request;
    r.first_token = token;
    if (r.index == p.requests || token < query_offset(p, 0)) return false;
    const Lengths lengths = read_lengths(p, r.index);
    const int position = lengths.keys - (lengths.end_token - token);
    r.first_page = lengths.first_page;
    item.first_position = max(position - p.chosen.window_left, 0);
    item.end_position = min(position + 1 + p.chosen.window_right, lengths.keys);
    return true;
  }

  __device__ static void describe(const Problem& p, const Band& band, Turn turn, bool is_owned, Item& item) {
    const Request& r = item.request;
    const int from_last = turn.in_head / band.splits, piece = turn.in_head - from_last * band.splits;
    const int in_band = band.row_tiles - 1 - from_last, row_tile = band.first_tile + in_band;
    item.kv_head = turn.head % p.kv_heads;
    item.first_slot = band.first_slot + (turn.head * band.row_tiles + in_band) * band.splits;
    item.first_row = row_tile * kRows;
    item.rows = min(r.queries * p.group.value - row_tile * kRows, kRows);

    const KeyRun run = keys_of_tile(p, r, row_tile);
    const int first_step = piece * band.piece_steps;
    // Under a window a middle tile may be the longest, so the last piece takes whatever is left.
    item.pieces = band.splits == 1 ? 1 : min(ceil_div<uint32_t>(run.steps, band.piece_steps), band.splits);
    item.piece = is_owned ? piece : item.pieces;
    const int steps = piece + 1 == item.pieces ? run.steps - first_step : band.piece_steps;
    // A tile may be too short to need this piece. It then takes one step over no keys, and is not written.
    const bool is_needed = item.piece < item.pieces;
    item.top_key = is_needed ? run.first_key + (first_step + steps - 1) * kKeys : r.keys;
    item.follows_segment = false;
    start_segment(item, is_needed ? steps : 1);

    item.factor = p.scale * p.k_scale[item.kv_head] * (p.softcap != 0 ? 1 : kLog2E);
    item.first_plain_key = r.first_key(p, item.place(p, kRows).query);
    item.end_plain_key = min(r.end_key(p, item.place(p, 0).query), p.mask.first_key_with_bits(r)) - kKeys + 1;
  }

  int ticket_ = ~blockIdx.x, band_ = 0;
};

}  // namespace neve::prefill
