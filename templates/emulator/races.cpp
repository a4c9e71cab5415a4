// Finds races on shared memory whatever order the warps ran in, by vector clocks.
//
// The agents are the warps and the mbarriers; a TMA load counts as a write by the mbarrier that reports it. Lanes of
// one warp are not told apart here: they run one after the other, so a race among them gives a wrong number.
#include <algorithm>

#include "machine.h"

namespace emu {

namespace {

void check_order(const Access& earlier, const char* earlier_verb, unsigned bytes, const char* verb, int chunk) {
  if (!(earlier.bytes & bytes) || current->warp->clock.has_seen(earlier.stamp)) return;
  const int at = 16 * chunk + __builtin_ctz(earlier.bytes & bytes), warps = current->block->warps.size();
  if (earlier.stamp.agent >= warps * launch.cluster)
    fail("race: byte %d of shared memory is %s with no wait for the TMA load that writes it", at, verb);
  fail("race: byte %d of shared memory is %s, and warp %d of block %d has %s it with no barrier between", at, verb,
       earlier.stamp.agent % warps, blocks[earlier.stamp.agent / warps].index, earlier_verb);
}

void record(Access& access, Stamp stamp, unsigned bytes) {
  access.bytes = access.stamp.agent == stamp.agent && access.stamp.time == stamp.time ? access.bytes | bytes : bytes;
  access.stamp = stamp;
}

unsigned bytes_in(int chunk, int at, int bytes) { return (1u << std::min(16, at + bytes - 16 * chunk)) - (1u << std::max(0, at - 16 * chunk)); }

}  // namespace

void Clock::join(const Clock& other) {
  if (times.size() < other.times.size()) times.resize(other.times.size());
  for (size_t agent = 0; agent < other.times.size(); ++agent) times[agent] = std::max(times[agent], other.times[agent]);
}

void Clock::see(Stamp stamp) {
  if (int(times.size()) <= stamp.agent) times.resize(stamp.agent + 1);
  times[stamp.agent] = stamp.time;
}

void release_to(Clock& clock) {
  Warp& warp = *current->warp;
  clock.join(warp.clock);
  ++warp.now.time;
  warp.clock.see(warp.now);
}

void note_read(Block& block, int at, int bytes) {
  const Stamp now = current->warp->now;
  for (int chunk = at / 16; chunk * 16 < at + bytes; ++chunk) {
    History& history = block.histories[chunk];
    const unsigned touched = bytes_in(chunk, at, bytes);
    check_order(history.write, "written", touched, "read", chunk);
    if (history.reads[0].stamp.agent != now.agent) history.reads[1] = history.reads[0];
    record(history.reads[0], now, touched);
  }
}

void note_write(Block& block, int at, int bytes, Stamp stamp) {
  for (int chunk = at / 16; chunk * 16 < at + bytes; ++chunk) {
    History& history = block.histories[chunk];
    const unsigned touched = bytes_in(chunk, at, bytes);
    check_order(history.write, "written", touched, "written", chunk);
    for (Access& read : history.reads) check_order(read, "read", touched, "written", chunk), read.bytes &= ~touched;
    record(history.write, stamp, touched);
    history.storer = stamp.agent == current->warp->now.agent ? current : nullptr;
    history.fences = current->fences;
  }
}

}  // namespace emu
