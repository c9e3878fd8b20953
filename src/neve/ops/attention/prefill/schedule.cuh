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
  __device__ void draw(const Problem& p) {
    ticket_ = uniform(threadIdx.x % 32 ? 0 : atomicAdd(&p.work_list->next_ticket, 1));
  }

  // A piece of a split item also joins the block's list of slots.
  __device__ void deal(const Problem& p, Item& item, int& last_slot) {
    for (int passed = 32; passed == 32; band_ += passed) {
      const int index = band_ + threadIdx.x % 32;
      passed = __popc(__ballot_sync(kAllLanes, index < p.bands && p.work_list->bands[index].end_ticket <= ticket_));
    }
    if (threadIdx.x % 32) return;
    Item dealt{};
    if (band_ < p.bands) describe(p, dealt);
    item = dealt;
    if (dealt.pieces > 1 && dealt.piece < dealt.pieces) {
      const int slot = dealt.first_slot + dealt.piece;
      p.slots[slot].item = dealt;
      p.slots[slot].earlier_slot = last_slot;
      last_slot = slot;
    }
  }

 private:
  __device__ void describe(const Problem& p, Item& item) const {
    const Band& band = p.work_list->bands[band_];
    const uint32_t per_head = band.row_tiles * band.splits, number = ticket_ - band.first_ticket;
    // The first section takes the remainder, so that the last is whole.
    const uint32_t heads = band.section_heads, later_heads = p.kv_heads - 1 - number / per_head;
    const uint32_t end_head = p.kv_heads - later_heads / heads * heads, size = min(end_head, heads);
    const uint32_t in_section = number - (end_head - size) * per_head, in_head = in_section / size;
    const int kv_head = end_head - size + in_section - in_head * size;
    const int from_last = in_head / band.splits, piece = in_head - from_last * band.splits;
    const int in_band = band.row_tiles - 1 - from_last, row_tile = band.first_tile + in_band;

    const Request& r = item.request = band.request;
    const KeyRun run = keys_of_tile(p, r, row_tile);
    const int first_step = piece * band.piece_steps;
    // Under a window a middle tile may be the longest, so the last piece takes whatever is left.
    item.pieces = band.splits == 1 ? 1 : min(ceil_div<uint32_t>(run.steps, band.piece_steps), band.splits);
    item.piece = piece;
    item.first_slot = band.first_slot + (kv_head * band.row_tiles + in_band) * band.splits;
    item.steps = piece + 1 == item.pieces ? run.steps - first_step : band.piece_steps;
    item.top_key = run.first_key + (first_step + item.steps - 1) * kKeys;
    // A tile may be too short to need this piece. It then takes one step over no keys, and is not written.
    if (piece >= item.pieces) {
      item.top_key = r.keys;
      item.steps = 1;
    }
    item.kv_head = kv_head;
    item.first_row = row_tile * kRows;
    item.rows = min(r.queries * p.group.value - row_tile * kRows, kRows);
    item.factor = p.scale * p.k_scale[kv_head] * (p.softcap != 0 ? 1 : kLog2E);
    item.first_plain_key = r.first_key(p, item.place(p, kRows).query);
    item.end_plain_key = min(r.end_key(p, item.place(p, 0).query), p.mask.first_key_with_bits(r)) - kKeys + 1;
  }

  int ticket_, band_ = 0;
};

}  // namespace neve::prefill
