// The emulated chip's state. One cluster runs at a time, on one host thread, with a fibre for each GPU thread.
//
// The schedule is the least kind one that hardware could choose: a warp runs as far as it can before the next starts,
// and an asynchronous result arrives only when it is waited for. Until then its destination is poison.
#pragma once

#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <vector>

#include "emulator.h"

namespace emu {

constexpr int POISON = 0xFF, OTHER_POISON = 0x5A;  // the first is NaN in every IEEE format
constexpr int MAX_LANES = 64;

struct Thread;
using Waiters = std::vector<Thread*>;

struct Region {
  const char* start;
  int64_t bytes;
  int64_t writable;
  const char* name;
};

// Filled by the host in place of the driver's 128 bytes. Axes are fastest first.
struct TensorMap {
  char* base;
  int64_t strides[5];  // in bytes
  uint32_t extents[5];
  uint16_t box[5];
  int16_t lower[3], upper[3];
  uint8_t steps[3], rank, element_bytes, swizzle_bytes, rounds_to_tf32, is_im2col;
};

struct Box {
  TensorMap map;
  int shared_at, at[5], tap[3];
};

// A moment in the life of a warp or an mbarrier.
struct Stamp {
  int agent = 0, time = 0;
};

// For each agent, the last of its moments that is known to have passed.
struct Clock {
  std::vector<int> times;
  bool has_seen(Stamp stamp) const { return stamp.time <= (stamp.agent < int(times.size()) ? times[stamp.agent] : 0); }
  void see(Stamp stamp);
  void join(const Clock& other);
};

// What a barrier hands from those who arrive to those who wait.
struct Handover {
  Clock arriving, complete;
};

struct Mbarrier : Handover {
  int agent, arrivals, pending, phase = 0;
  // The block must wait for one of these before it ends, or another block's last arrival may find it gone.
  int remote_phase = 0, remote_cluster_phase = 0;
  int64_t bytes = 0;
  std::vector<Box> loads;
  Waiters waiters;
};

struct NamedBarrier {
  Clock arriving;
  int arrived = 0, expected = 0;
  Waiters waiters;
};

struct Copy {
  int to, bytes, group;
  const void* from;  // null: zeros
};

struct Wgmma {
  const WarpgroupShape* shape;
  void* d[32];
  const unsigned* a_words[32];
  uint64_t a, b;
  bool add;
  int group;
};

struct Warp {
  Stamp now;
  Clock clock;
  int size = 0, arrived = 0;
  const char* operation = nullptr;
  void* operands[MAX_LANES];
  Waiters waiters;
  std::deque<Wgmma> wgmmas;
  int wgmma_groups = 0;
  bool wgmma_fenced = false;
  int registers = 0;  // for each thread, once setmaxnreg has said
};

struct Access {
  Stamp stamp;
  unsigned bytes = 0;  // a bit for each
};

// Of 16 bytes of shared memory.
struct History {
  Access write, reads[2];          // the last, and the last by two different warps
  int fences = 0;                  // how many proxy fences the storer had passed
  const Thread* storer = nullptr;  // unless TMA wrote last
};

struct Block {
  int index = 0, rank = 0, alive = 0, awaited_cluster_phase = 0;
  struct alignas(16) Chunk { char bytes[16]; };
  std::vector<Chunk> shared;
  std::vector<History> histories;  // one for each chunk
  std::vector<Warp> warps;
  NamedBarrier barriers[16];
  std::map<int, Mbarrier> mbarriers;
};

struct Thread {
  Block* block;
  Warp* warp;
  int index, lane, slot;
  bool done = false, may_touch_global = false;
  const char* waiting_for = nullptr;
  int fences = 0, cluster_phase = 0, copy_groups = 0, store_groups = 0;
  std::vector<Copy> copies;
  std::vector<std::pair<int, Box>> stores;  // by group
};

struct Launch {
  void (*entry)(const void* params);
  const void* params;
  const Region* regions;
  int64_t region_count, blocks, threads, shared_bytes, cluster, lanes;
  int64_t reversed;  // for a second run: blocks and warps go last to first, and shared memory starts with another poison
};

extern Launch launch;
extern std::vector<Block> blocks;  // of the running cluster
extern Thread* current;
extern int agent_count;

[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
void sleep_on(Waiters& waiters, const char* what);
void wake(Waiters& waiters);
void let_others_run();
// Every lane of the warp must call this with the same operation. The last to arrive does the work for all.
void collective(const char* operation, void* operands, void (*work)(Warp& warp));
Block& peer(int rank);

// Whoever joins this clock later is ordered after all that the current warp has done.
void release_to(Clock& clock);
void note_read(Block& block, int at, int bytes);
void note_write(Block& block, int at, int bytes, Stamp stamp);

char* shared_of(Block& block, int at, int bytes, int alignment);
// What TMA or wgmma reads: it must not have been written without a proxy fence since.
const char* async_shared(Block& block, int at, int bytes);
inline int swizzled(int at, int width) { return width ? at ^ (at >> 7 & (width / 16 - 1)) << 4 : at; }

}  // namespace emu
