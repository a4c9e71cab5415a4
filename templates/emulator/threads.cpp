// Launches, the scheduler, barriers and warp collectives.
#include "fibre.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>

#include "machine.h"

namespace emu {

Launch launch;
std::vector<Block> blocks;
Thread* current;
int agent_count;

namespace {

constexpr int REGISTER_FILE = 65536;

std::vector<Thread> threads;
std::vector<char*> stacks;
std::vector<Fibre> fibres;
Fibre host;
std::deque<Thread*> ready;
char message[512];
struct {
  int arrived, alive, phase;
  int relaxed_phase, ordering_phase;  // the last with a relaxed arrival, and the last with none
  Waiters waiters;
  Handover clocks;
} cluster;

// Gives the processor to the next ready thread, or back to the host if there is none.
void run_next() {
  Thread* const self = current;
  if (ready.empty()) return fibres[self->slot].switch_to(host);
  current = ready.front();
  ready.pop_front();
  if (current != self) fibres[self->slot].switch_to(fibres[current->slot]);
}

void release_if_full(NamedBarrier& barrier, const Block& block) {
  if (barrier.arrived < (barrier.expected ? barrier.expected : block.alive)) return;
  barrier.arrived = 0;
  for (Thread* waiter : barrier.waiters) waiter->warp->clock.join(barrier.arriving);
  barrier.arriving.times.clear();
  wake(barrier.waiters);
}

void release_cluster_if_full() {
  if (cluster.arrived < cluster.alive) return;
  cluster.arrived = 0;
  if (++cluster.phase != cluster.relaxed_phase) cluster.ordering_phase = cluster.phase;
  cluster.clocks.complete = cluster.clocks.arriving;
  wake(cluster.waiters);
}

void thread_main() {
  launch.entry(launch.params);
  Block& block = *current->block;
  if (!current->stores.empty()) fail("the thread ends while a TMA store still reads shared memory");
  if (!current->warp->wgmmas.empty()) fail("the thread ends with a wgmma that nobody waited for");
  if (block.barriers[0].arrived && !block.barriers[0].expected) fail("divergence: the thread ends while others wait at a barrier");
  if (--block.alive == 0)
    for (const auto& [at, mbarrier] : block.mbarriers) {
      if (!mbarrier.loads.empty()) fail("the block ends while a TMA load still writes its shared memory");
      if (mbarrier.remote_phase && block.awaited_cluster_phase < mbarrier.remote_cluster_phase)
        fail("race: the block ends with no wait for another block's arrival at its mbarrier at byte %d", at);
    }
  current->done = true;
  if (current->cluster_phase <= cluster.phase) --cluster.alive, release_cluster_if_full();
  run_next();
}

void start_cluster(int64_t first_block) {
  const int warps = (launch.threads + launch.lanes - 1) / launch.lanes, chunks = (launch.shared_bytes + 15) / 16;
  blocks.assign(launch.cluster, Block());
  threads.assign(launch.cluster * launch.threads, Thread());
  cluster = {0, int(threads.size()), 0, 0, 0, {}, {}};
  agent_count = 0;
  Waiters all;
  for (int rank = 0; rank < launch.cluster; ++rank) {
    Block& block = blocks[rank];
    block.index = first_block + rank, block.rank = rank, block.alive = launch.threads;
    block.shared.resize(chunks), block.histories.resize(chunks), block.warps.resize(warps);
    for (Warp& warp : block.warps) warp.clock.see(warp.now = {agent_count++, 1});
    if (chunks) std::memset(block.shared.data(), launch.reversed ? OTHER_POISON : POISON, 16 * chunks);
    for (int index = 0; index < launch.threads; ++index) {
      const int slot = rank * launch.threads + index;
      Thread& thread = threads[slot];
      thread.block = &block, thread.warp = &block.warps[index / launch.lanes];
      thread.index = index, thread.lane = index % launch.lanes, thread.slot = slot;
      ++thread.warp->size;
      // Stacks that all start at one offset in a page would evict each other from the cache.
      fibres[slot].prepare(stacks[slot], STACK_BYTES - slot % 64 * 192, thread_main);
      all.push_back(&thread);
    }
  }
  ready.clear();
  wake(all);
}

void describe_deadlock() {
  const Thread* stuck = nullptr;
  for (const Thread& thread : threads)
    if (!thread.done && (!stuck || (thread.warp->arrived && !stuck->warp->arrived))) stuck = &thread;
  if (!stuck) return;
  if (stuck->warp->arrived)
    std::snprintf(message, sizeof message, "divergence: only %d lanes of warp %d in block %d reach %s", stuck->warp->arrived,
                  stuck->index / int(launch.lanes), stuck->block->index, stuck->warp->operation);
  else
    std::snprintf(message, sizeof message, "deadlock: thread %d of block %d waits for ever at %s", stuck->index,
                  stuck->block->index, stuck->waiting_for);
}

}  // namespace

void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const int length = std::min<int>(std::vsnprintf(message, 400, format, arguments), 399);
  va_end(arguments);
  std::snprintf(message + length, sizeof message - length, " (thread %d of block %d)", current->index, current->block->index);
  fibres[current->slot].switch_to(host);
  __builtin_unreachable();
}

void sleep_on(Waiters& waiters, const char* what) {
  current->waiting_for = what;
  waiters.push_back(current);
  run_next();
}

void wake(Waiters& waiters) {
  std::sort(waiters.begin(), waiters.end());
  if (launch.reversed) std::reverse(waiters.begin(), waiters.end());
  ready.insert(ready.end(), waiters.begin(), waiters.end());
  waiters.clear();
}

void let_others_run() {
  ready.push_back(current);
  run_next();
}

void collective(const char* operation, void* operands, void (*work)(Warp& warp)) {
  Warp& warp = *current->warp;
  if (warp.arrived && warp.operation != operation) fail("divergence: lanes of one warp are at %s and at %s", warp.operation, operation);
  warp.operation = operation;
  warp.operands[current->lane] = operands;
  if (++warp.arrived < warp.size) return sleep_on(warp.waiters, operation);
  work(warp);
  warp.arrived = 0;
  // To the front, so that this warp goes on before any other.
  for (; !warp.waiters.empty(); warp.waiters.pop_back()) ready.push_front(warp.waiters.back());
}

Block& peer(int rank) {
  if (rank < 0 || rank >= launch.cluster) fail("the cluster has no block %d", rank);
  if (!blocks[rank].alive) fail("block %d of the cluster has ended, and its shared memory is gone", rank);
  return blocks[rank];
}

int thread_index() { return current->index; }
int block_index() { return current->block->index; }
int block_count() { return launch.blocks; }
void await_previous_kernel() { current->may_touch_global = true; }

void barrier(int id, int count, bool wait) {
  if (id < 0 || id > 15 || count % launch.lanes) fail("barrier %d cannot be for %d threads", id, count);
  Block& block = *current->block;
  NamedBarrier& barrier = block.barriers[id];
  if (barrier.arrived && barrier.expected != count) fail("threads disagree on how many meet at barrier %d", id);
  barrier.expected = count;
  ++barrier.arrived;
  release_to(barrier.arriving);
  current->waiting_for = "a barrier";
  if (wait) barrier.waiters.push_back(current);
  release_if_full(barrier, block);
  if (wait) run_next();
}

void cluster_arrive(bool releases) {
  current->cluster_phase = cluster.phase + 1;
  ++cluster.arrived;
  if (releases) release_to(cluster.clocks.arriving);
  else cluster.relaxed_phase = current->cluster_phase;
  release_cluster_if_full();
}

void cluster_wait() {
  if (cluster.phase < current->cluster_phase) sleep_on(cluster.waiters, "the cluster barrier");
  current->warp->clock.join(cluster.clocks.complete);
  current->block->awaited_cluster_phase = cluster.ordering_phase;
}

void set_registers(int count) {
  if (count < 24 || count > 256 || count % 8) fail("setmaxnreg cannot give a thread %d registers", count);
  collective("setmaxnreg", &count, [](Warp& warp) {
    warp.registers = *static_cast<int*>(warp.operands[0]);
    // What a block has is what it was launched with: the same multiple of 8 for each thread.
    int spare = REGISTER_FILE / launch.threads / 8 * 8 * launch.threads;
    for (const Warp& other : current->block->warps) spare -= other.registers * other.size;
    if (spare < 0) fail("deadlock: setmaxnreg waits for %d registers that no warp releases", -spare);
  });
}

void sync_warp() { collective("a warp barrier", nullptr, [](Warp&) {}); }

void shuffle(void* to, const void* from, int bytes, int lane) {
  struct Operands { void* to; const void* from; int bytes, lane; } mine = {to, from, bytes, lane};
  collective("a shuffle", &mine, [](Warp& warp) {
    for (int lane = 0; lane < warp.size; ++lane) {
      const Operands& reader = *static_cast<Operands*>(warp.operands[lane]);
      const int source = reader.lane & (launch.lanes - 1);
      if (source >= warp.size) fail("a shuffle reads lane %d, which the warp does not have", source);
      std::memcpy(reader.to, static_cast<Operands*>(warp.operands[source])->from, reader.bytes);
    }
  });
}

// Returns null, or what went wrong.
extern "C" const char* emu_run(const Launch* request) {
  launch = *request;
  message[0] = 0;
  while (int64_t(stacks.size()) < launch.cluster * launch.threads) {
    char* const stack = new_stack();
    if (!stack) return "the host has no memory left for the threads' stacks";
    stacks.push_back(stack);
  }
  fibres.resize(stacks.size());
  const int64_t clusters = launch.blocks / launch.cluster;
  for (int64_t i = 0; i < clusters && !message[0]; ++i) {
    start_cluster((launch.reversed ? clusters - 1 - i : i) * launch.cluster);
    current = ready.front();
    ready.pop_front();
    host.switch_to(fibres[current->slot]);
    if (!message[0]) describe_deadlock();
  }
  return message[0] ? message : nullptr;
}

}  // namespace emu
