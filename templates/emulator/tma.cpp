// mbarriers and the tensor memory accelerator.
#include <algorithm>

#include "machine.h"

namespace emu {

namespace {

Mbarrier& mbarrier_of(Block& block, int at) {
  const auto found = block.mbarriers.find(at);
  if (found == block.mbarriers.end()) fail("the mbarrier at byte %d of block %d is not initialised", at, block.index);
  return found->second;
}

void advance_if_complete(Mbarrier& barrier) {
  if (barrier.pending || barrier.bytes) return;
  barrier.pending = barrier.arrivals;
  barrier.arriving.see({barrier.agent, ++barrier.phase});
  barrier.complete = barrier.arriving;
}

int row_bytes(const TensorMap& map) { return map.box[0] * map.element_bytes; }

int box_rows(const TensorMap& map) {
  int rows = 1;
  for (int axis = 1; axis < (map.is_im2col ? 2 : map.rank); ++axis) rows *= map.box[axis];
  return rows;
}

void check_coordinates(const TensorMap& map, const int* at, int rank, const unsigned short* tap) {
  if (rank != map.rank || !tap != !map.is_im2col) fail("a TMA instruction does not match its tensor map's rank or mode");
  if (int64_t(at[0]) * map.element_bytes % 16) fail("misaligned TMA box: it starts at element %d of a row", at[0]);
}

Box checked_box(const void* opaque, int shared_at, const int* at, int rank, const unsigned short* tap) {
  Box box = {*static_cast<const TensorMap*>(opaque), shared_at, {}, {}};
  const TensorMap& map = box.map;
  check_coordinates(map, at, rank, tap);
  if (!current->may_touch_global) fail("a TMA copy comes before await_previous_kernel");
  shared_of(*current->block, shared_at, box_rows(map) * row_bytes(map), 128);
  std::copy(at, at + rank, box.at);
  for (int axis = 0; tap && axis < rank - 2; ++axis) {
    // Hardware keeps only the low bits, and says nothing.
    box.tap[axis] = tap[axis] & (rank == 3 ? 0xFFFF : rank == 4 ? 0xFF : 0x1F);
  }
  return box;
}

// Moves to the next row of the box: the next pixel that the filter visits, in an im2col map.
void next_row(const Box& box, int* at) {
  const TensorMap& map = box.map;
  for (int axis = 1; axis < map.rank; ++axis) {
    const bool spatial = map.is_im2col && axis < map.rank - 1;
    at[axis] += spatial ? map.steps[axis - 1] : 1;
    if (map.is_im2col && !spatial) return;
    if (at[axis] < (spatial ? int64_t(map.extents[axis]) + map.upper[axis - 1] : box.at[axis] + map.box[axis])) return;
    at[axis] = spatial ? map.lower[axis - 1] : box.at[axis];
  }
}

// Calls `visit(shared offset, global address, bytes that exist)` for every 16 bytes of the box.
template <class Visit> void for_each_chunk(const Box& box, Visit visit) {
  const TensorMap& map = box.map;
  int at[5];
  std::copy(box.at, box.at + 5, at);
  for (int row = 0, rows = box_rows(map); row < rows; ++row, next_row(box, at)) {
    bool exists = true;
    char* start = map.base;
    for (int axis = 1; axis < map.rank; ++axis) {
      const int64_t position = at[axis] + (map.is_im2col && axis < map.rank - 1 ? box.tap[axis - 1] : 0);
      exists &= position >= 0 && position < map.extents[axis];
      start += position * map.strides[axis];
    }
    for (int along = 0; along < row_bytes(map); along += 16) {
      const int64_t byte = int64_t(at[0]) * map.element_bytes + along, left = int64_t(map.extents[0]) * map.element_bytes - byte;
      visit(swizzled(box.shared_at + row * row_bytes(map) + along, map.swizzle_bytes), start + byte,
            exists && byte >= 0 ? int(std::clamp<int64_t>(left, 0, 16)) : 0);
    }
  }
}

void deliver(Block& block, const Box& box) {
  for_each_chunk(box, [&](int at, const char* from, int bytes) {
    char* const to = shared_of(block, at, 16, 16);
    std::memset(to, 0, 16);
    if (bytes) std::memcpy(to, global(from, bytes, 16, false), bytes);
    for (int i = 0; box.map.rounds_to_tf32 && i < 4; ++i) reinterpret_cast<float*>(to)[i] = round_to_tf32(reinterpret_cast<float*>(to)[i], true);
  });
}

}  // namespace

void mbarrier_init(int at, int arrivals) {
  shared_of(*current->block, at, 8, 8);
  Mbarrier& barrier = current->block->mbarriers[at] = Mbarrier();
  barrier.agent = agent_count++;
  barrier.arrivals = barrier.pending = arrivals;
}

void mbarrier_wait(int at, int parity) {
  Mbarrier& barrier = mbarrier_of(*current->block, at);
  while ((barrier.phase & 1) == parity) {
    if (barrier.pending || barrier.loads.empty()) {
      sleep_on(barrier.waiters, "an mbarrier");
      continue;
    }
    for (const Box& box : barrier.loads) {
      deliver(*current->block, box);
      barrier.bytes -= box_rows(box.map) * row_bytes(box.map);
    }
    barrier.loads.clear();
    advance_if_complete(barrier);
    wake(barrier.waiters);
  }
  // A parity tells only two phases apart: a waiter that could have come a phase sooner would have passed too soon.
  if (!current->warp->clock.has_seen({barrier.agent, barrier.phase - 1}))
    fail("race: a wait at the mbarrier at byte %d is not ordered after the phase before the one it is for", at);
  current->warp->clock.join(barrier.complete);
  if (barrier.phase >= barrier.remote_phase) barrier.remote_phase = 0;
}

void mbarrier_arrive(int at, int rank, int expected_bytes) {
  Mbarrier& barrier = mbarrier_of(rank < 0 ? *current->block : peer(rank), at);
  if (--barrier.pending < 0) fail("too many arrivals at the mbarrier at byte %d", at);
  if (rank >= 0 && rank != current->block->rank)
    barrier.remote_phase = barrier.phase + 1, barrier.remote_cluster_phase = current->cluster_phase + 1;
  barrier.bytes += expected_bytes;
  release_to(barrier.arriving);
  advance_if_complete(barrier);
  if (!barrier.pending || barrier.pending == barrier.arrivals) wake(barrier.waiters);
}

void send_cluster(int at, const unsigned* words, int barrier_at, int rank) {
  Block& block = peer(rank);
  Mbarrier& barrier = mbarrier_of(block, barrier_at);
  std::memcpy(shared_of(block, at, 16, 16), words, 16);
  note_write(block, at, 16, {barrier.agent, barrier.phase + 1});
  barrier.bytes -= 16;
  advance_if_complete(barrier);
  wake(barrier.waiters);
}

void tma_prefetch(const void* map, const int* at, int rank) { check_coordinates(*static_cast<const TensorMap*>(map), at, rank, nullptr); }

void tma_load(int to, const void* map, int barrier_at, const int* at, int rank, const unsigned short* tap, int multicast) {
  const Box box = checked_box(map, to, at, rank, tap);
  for (int block_rank = 0; block_rank < 16; ++block_rank) {
    if (multicast ? !(multicast >> block_rank & 1) : block_rank != current->block->rank) continue;
    Block& block = peer(block_rank);
    const int bytes = box_rows(box.map) * row_bytes(box.map);
    std::memset(shared_of(block, to, bytes, 128), POISON, bytes);
    Mbarrier& barrier = mbarrier_of(block, barrier_at);
    note_write(block, to, bytes, {barrier.agent, barrier.phase + 1});
    barrier.loads.push_back(box);
    wake(barrier.waiters);
  }
}

void tma_store(const void* map, int from, const int* at, int rank) {
  const Box box = checked_box(map, from, at, rank, nullptr);
  // The copy may start at once, so its source must be complete and fenced now, and stay so until the wait.
  for_each_chunk(box, [](int at, char*, int) { async_shared(*current->block, at, 16); });
  current->stores.emplace_back(current->store_groups, box);
}

void tma_store_commit() { ++current->store_groups; }

void tma_store_wait(int pending) {
  auto& stores = current->stores;
  if (!stores.empty()) let_others_run();
  auto store = stores.begin();
  for (; store != stores.end() && store->first < current->store_groups - pending; ++store)
    for_each_chunk(store->second, [](int at, char* to, int bytes) {
      // The card writes all 16 bytes even where a row ends inside them.
      if (bytes) std::memcpy(global(to, 16, 16, true), shared(at, 16, 16, false), 16);
    });
  stores.erase(stores.begin(), store);
}

}  // namespace emu
