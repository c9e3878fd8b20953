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

// Turns one warp's tickets into items. A short item's time is this warp's, so all its loads are issued together.
class Dealer {
 public:
  __device__ void deal_first(const Problem& p, Item& item, int& last_slot, bool rehearsal) {
    if (!rehearsal) {
      if (p.work_list) prefetch_l1(&p.work_list->bands[min(threadIdx.x % 32, p.bands)]);
      if (p.bands > kListThreads) band_ = p.work_list->first_band;
      draw(p);
    }
    deal(p, nullptr, item, last_slot, rehearsal);
  }

  // Only the first lane gets the ticket. Without a list the blocks take their turns forwards and backwards, which evens
  // out items that get shorter.
  __device__ void draw(const Problem& p) {
    if (!p.work_list) ticket_ = (ticket_ + gridDim.x) / gridDim.x * 2 * gridDim.x - 1 - ticket_;
    else if (threadIdx.x % 32 == 0) ticket_ = atomicInc(&p.work_list->next_ticket, ~0u);
  }

  // A `rehearsal` deals from `only_band`, and reads no memory.
  __device__ void deal(const Problem& p, const Item* previous, Item& item, int& last_slot, bool rehearsal = false) {
    const bool is_first_lane = threadIdx.x % 32 == 0;
    if (previous && previous->later_steps) {
      if (!is_first_lane) return;
      item = *previous;
      item.top_key -= item.steps * kKeys;
      return start_segment(item, item.later_steps, item.pieces, Item::kFollowsSegment);
    }
    const int ticket = rehearsal ? 0 : uniform(ticket_);
    const bool from_list = p.work_list && !rehearsal;
    if (from_list ? !find_band(p, ticket) : ticket >= p.only_band.end_ticket) {
      if (is_first_lane) item.steps = 0;
      return;
    }
    const Band band = from_list ? p.work_list->bands[band_] : p.only_band;
    const Turn turn = find_turn(p, band, ticket);
    Request r = band.request;
    r.index += turn.head / p.kv_heads;
    int2 positions{r.first_key(p, 0), r.keys};
    // Tokens are dealt in order, so a token's request is none before the previous one's.
    const bool is_owned =
        !p.is_sparse() || rehearsal || join_owner(p, previous ? previous->request.index : 0, r, positions);
    if (!is_first_lane) return;
    item.request = r;
    item.first_position = positions.x;
    item.end_position = positions.y;
    const int slot = describe(p, band, r, turn, is_owned, rehearsal, item);
    // A piece of a split item also joins the block's list of slots.
    if (slot != kNoSlot) {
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

  __device__ static void start_segment(Item& item, int steps, int pieces, int ending) {
    item.ending = ending | (pieces > 1 || steps > kSegmentSteps ? Item::kIsPartial : 0);
    item.steps = min(steps, kSegmentSteps);
    item.later_steps = max(steps - kSegmentSteps, 0);
  }

  __device__ bool find_band(const Problem& p, int ticket) {
    const int end = p.bands > kListThreads ? p.work_list->end_band : p.bands;
    for (int passed = 32; passed == 32; band_ += passed) {
      const int index = band_ + threadIdx.x % 32;
      passed = __popc(__ballot_sync(kAllLanes, index < end && p.work_list->bands[index].end_ticket <= ticket));
    }
    return band_ < end;
  }

  __device__ static Turn find_turn(const Problem& p, const Band& band, int ticket) {
    const uint32_t per_head = band.row_tiles * band.splits, number = ticket - band.first_ticket;
    // The first section takes the remainder, so that the last is whole.
    const uint32_t all_heads = band.requests * p.kv_heads, heads = band.section_heads;
    const uint32_t end_head = all_heads - (all_heads * per_head - 1 - number) / (per_head * heads) * heads;
    const uint32_t size = min(end_head, heads), in_section = number - (end_head - size) * per_head;
    return {end_head - size + in_section % size, in_section / size};
  }

  // `r` is a token of sparse attention. It gets its request's number and pages, and the positions that it may see.
  __device__ static bool join_owner(const Problem& p, int earliest_request, Request& r, int2& positions) {
    r.first_token = r.index;
    r.index = owner_of(p, r.first_token, earliest_request);
    if (r.index == p.requests || r.first_token < query_offset(p, 0)) {
      positions = {};
      return false;
    }
    const Lengths lengths = read_lengths(p, r.index);
    const int position = lengths.keys - (lengths.end_token - r.first_token);
    r.first_page = lengths.first_page;
    positions = {max(position - p.chosen.window_left, 0), min(position + 1 + p.chosen.window_right, lengths.keys)};
    return true;
  }

  // Returns the slot that the item will fill, if any.
  __device__ static int describe(const Problem& p, const Band& band, const Request& r, Turn turn, bool is_owned,
                                 bool rehearsal, Item& item) {
    const int kv_head = turn.head % p.kv_heads;
    const float k_scale = rehearsal ? 1 : p.k_scale[kv_head], v_scale = rehearsal ? 1 : p.v_scale[kv_head];
    const bool is_split = band.splits > 1;
    const int from_last = is_split ? turn.in_head / band.splits : turn.in_head;
    const int piece = turn.in_head - from_last * band.splits;
    const int in_band = band.row_tiles - 1 - from_last, row_tile = band.first_tile + in_band;
    const int first_slot = item.first_slot = band.first_slot + (turn.head * band.row_tiles + in_band) * band.splits;
    const int first_row = item.first_row = row_tile * kRows;
    const int rows = item.rows = min(r.queries * p.group.value - first_row, kRows);
    item.kv_head = kv_head;
    item.first_plain_key = r.first_key(p, p.group.divide(first_row + rows - 1).quotient);
    item.end_plain_key =
        min(r.end_key(p, p.group.divide(first_row).quotient), kExtras ? p.mask.first_key_with_bits(r) : kMaxKeys) -
        kKeys + 1;

    KeyRun run = keys_of_tile(p, r, row_tile);
    if (kSkips && !rehearsal) run = {0, *p.skipping.list(p, r.index, kv_head, row_tile)};
    const int first_step = piece * band.piece_steps;
    // Under a window a middle tile may be the longest, so the last piece takes whatever is left.
    const int pieces = item.pieces = is_split ? min(ceil_div<uint32_t>(run.steps, band.piece_steps), band.splits) : 1;
    const int steps = piece + 1 == pieces ? run.steps - first_step : band.piece_steps;
    // A tile may be too short to need this piece. It then takes one step over no keys, and is not written.
    const bool is_needed = is_owned && piece < pieces;
    item.piece = is_needed ? piece : pieces;
    item.top_key = is_needed ? run.first_key + (first_step + steps - 1) * kKeys : r.keys;
    start_segment(item, is_needed ? steps : 1, pieces, 0);
    item.factor = p.scale * k_scale * (p.is_capped() ? 1 : kLog2E);
    item.v_scale = v_scale;
    return is_needed && pieces > 1 ? first_slot + piece : kNoSlot;
  }

  int ticket_ = ~blockIdx.x, band_ = 0;
};

}  // namespace neve::prefill
