// Checked access to global and shared memory, and cp.async.
#include <cstdlib>

#include "machine.h"

namespace emu {

void* global(const void* pointer, long bytes, int alignment, bool write) {
  const char* const at = static_cast<const char*>(pointer);
  const char* const verb = write ? "write" : "read";
  if (!current->may_touch_global) fail("a %s of global memory comes before await_previous_kernel", verb);
  const Region* const end = launch.regions + launch.region_count;
  for (const Region* region = launch.regions; region != end; ++region) {
    if (at < region->start || at + bytes > region->start + region->bytes) continue;
    if (reinterpret_cast<uintptr_t>(at) & (alignment - 1))
      fail("misaligned %s of %ld bytes at byte %td of %s", verb, bytes, at - region->start, region->name);
    if (write && !region->writable) fail("write to the input %s, at byte %td", region->name, at - region->start);
    return const_cast<char*>(at);
  }
  const auto distance = [&](const Region* region) { return std::llabs(at - region->start - region->bytes / 2) - region->bytes / 2; };
  const Region* nearest = launch.regions;
  for (const Region* region = launch.regions; region != end; ++region)
    if (distance(region) < distance(nearest)) nearest = region;
  fail("out-of-bounds %s of %ld bytes at byte %td of %s, which has %ld", verb, bytes, at - nearest->start, nearest->name, long(nearest->bytes));
}

char* shared_of(Block& block, int at, int bytes, int alignment) {
  if (at < 0 || at + bytes > launch.shared_bytes)
    fail("out-of-bounds access of %d bytes at byte %d of shared memory, which has %ld", bytes, at, long(launch.shared_bytes));
  if (at & (alignment - 1)) fail("misaligned access of %d bytes at byte %d of shared memory", bytes, at);
  return reinterpret_cast<char*>(block.shared.data()) + at;
}

void* shared(int at, int bytes, int alignment, bool write) {
  char* const memory = shared_of(*current->block, at, bytes, alignment);
  write ? note_write(*current->block, at, bytes, current->warp->now) : note_read(*current->block, at, bytes);
  return memory;
}

const void* remote_shared(int at, int bytes, int alignment, int rank) {
  const char* const memory = shared_of(peer(rank), at, bytes, alignment);
  note_read(peer(rank), at, bytes);
  return memory;
}

const char* async_shared(Block& block, int at, int bytes) {
  const char* const memory = shared_of(block, at, bytes, 1);
  const History& history = block.histories[at / 16];
  if (history.storer && history.storer->fences == history.fences)
    fail("TMA or wgmma reads byte %d of shared memory, which thread %d wrote with no proxy fence after", at, history.storer->index);
  note_read(block, at, bytes);
  return memory;
}

void async_proxy_fence() { ++current->fences; }

void copy_async(int to, const void* from, int bytes, bool exists) {
  std::memset(shared(to, bytes, bytes, true), POISON, bytes);
  current->copies.push_back({to, bytes, current->copy_groups, exists ? global(from, bytes, bytes, false) : nullptr});
}

void copy_commit() { ++current->copy_groups; }

void copy_wait(int pending) {
  auto copy = current->copies.begin();
  for (; copy != current->copies.end() && copy->group < current->copy_groups - pending; ++copy) {
    void* const to = shared(copy->to, copy->bytes, copy->bytes, true);
    copy->from ? std::memcpy(to, copy->from, copy->bytes) : std::memset(to, 0, copy->bytes);
  }
  current->copies.erase(current->copies.begin(), copy);
}

}  // namespace emu
